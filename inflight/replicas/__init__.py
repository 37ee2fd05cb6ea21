"""Several engines behind one frontend, as Ray actors."""

"""A report has a short form on the wire, which must lose nothing."""

import pickle
from dataclasses import fields, replace

import pytest

from inflight.engine.process.messages import Report
from inflight.scheduler.request import Update
from inflight.scheduler.stats import Stats

WITH_THE_FINISH = {"timings", "error"}


@pytest.mark.parametrize("name", [each.name for each in fields(Update)])
def test_each_field_of_an_update_arrives(name):
    update = replace(Update("id", [7], finish_reason="error" if name in WITH_THE_FINISH else None), **{name: "set"})
    report = Report([update, Update("other", [8])], Stats(*range(len(fields(Stats)))))
    assert pickle.loads(pickle.dumps(report)) == report

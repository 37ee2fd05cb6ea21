"""The manifests against Kubernetes' own schemas, and their command line against ours."""

import json
import re
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from inflight.cli.main import app

DEPLOY = Path(__file__).parents[1] / "deploy"
RESOURCES = {
    each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes/1-node/inflight.yaml").read_text())
}
POD = RESOURCES["StatefulSet"]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


@pytest.mark.parametrize("kind", RESOURCES)
def test_a_resource_meets_its_schema_and_would_not_with_a_misspelt_field(kind):
    resource = RESOURCES[kind]
    kubernetes_validate.validate(resource, "1.35", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"selecter": {}}}, "1.35", strict=True)


@pytest.mark.parametrize("nodes", [2, 4])
def test_more_nodes_scale_the_same_set(nodes):
    folder = DEPLOY / f"kubernetes/{nodes}-nodes"
    overlay = yaml.safe_load((folder / "kustomization.yaml").read_text())
    assert (folder / overlay["resources"][0] / "inflight.yaml").exists()
    assert overlay["replicas"] == [{"name": RESOURCES["StatefulSet"]["metadata"]["name"], "count": nodes}]


def flags_with(arguments):
    """What `inflight serve` makes of the image's entry point and these arguments."""
    _, command, *flags = json.loads(re.search("^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1])
    return typer.main.get_command(app).commands[command].make_context(command, flags + arguments).params


def test_a_pod_has_time_to_drain():
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    draining = float(flags_with(CONTAINER["args"])["shutdown_timeout"])
    assert float(pause) + draining < POD["terminationGracePeriodSeconds"]


def test_the_image_looks_for_the_driver_and_takes_the_cpu_only_when_told(monkeypatch):
    assert flags_with(CONTAINER["args"])["device"] == "cuda"
    monkeypatch.setenv(*re.search("^ENV (INFLIGHT_DEVICE)=(.*)", DOCKERFILE, re.M).groups())
    assert flags_with([])["device"] == "cuda"
    assert flags_with(["--device", "cpu"])["device"] == "cpu"
    assert "/usr/local/nvidia/lib64" in re.search("^ENV LD_LIBRARY_PATH=(.*)", DOCKERFILE, re.M)[1].split(":")


def test_the_manifests_open_the_metrics_and_the_image_alone_does_not():
    assert flags_with(CONTAINER["args"])["public_metrics"] and not flags_with([])["public_metrics"]

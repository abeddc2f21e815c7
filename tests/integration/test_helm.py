"""The Helm chart, rendered with the values that its page shows. No cluster is involved."""

import asyncio
import re
import subprocess
from importlib.metadata import version

import pytest
import yaml

from support.deployment import ADMIN_KEY, TESTS, clean_environ, with_database
from support.waiting import until
from turngate.contracts.config import ProviderConfig
from turngate.contracts.settings import Settings
from turngate.devstack.stack import answers
from turngate.isolation.programs import programs

ROLES = ("migrate", "api", "worker")
CHART = TESTS.parent / "infra/helm/turngate"
[SHOWN] = re.findall(r"```yaml\n(.*?)```", (TESTS.parent / "docs/kubernetes.md").read_text(), re.S)


@pytest.fixture
def helm(tmp_path):
    def run(*command, **changes):
        (tmp_path / "shown.yaml").write_text(SHOWN)
        (tmp_path / "changes.yaml").write_text(yaml.safe_dump(changes))
        files = ["--values", "shown.yaml", "--values", "changes.yaml"]
        return subprocess.run(
            [programs(["kubernetes-helm ==4.2.0"]) / "helm", *command, CHART, *files],
            env=clean_environ() | {"HOME": str(tmp_path), "KUBECONFIG": str(tmp_path / "none")},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


def rendered(helm, **changes):
    done = helm("template", "turngate", **changes)
    assert done.returncode == 0, done.stderr
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(done.stdout) if o}


def template_of(objects, role):
    kind = "Job" if role == "migrate" else "Deployment"
    return objects[kind, f"turngate-{role}"]["spec"]["template"]


def pod_of(objects, role):
    return template_of(objects, role)["spec"]


def config_of(objects, role):
    """The text that Kubernetes would put in the file that `TURNGATE_CONFIG` names."""
    template = template_of(objects, role)
    [container], [volume] = template["spec"]["containers"], template["spec"]["volumes"]
    [mount], [item] = container["volumeMounts"], volume["downwardAPI"]["items"]
    assert mount["name"] == volume["name"]
    assert variables_of(container)["TURNGATE_CONFIG"] == f"{mount['mountPath']}/{item['path']}"
    [key] = re.fullmatch(r"metadata\.annotations\['(.+)'\]", item["fieldRef"]["fieldPath"]).groups()
    return template["metadata"]["annotations"][key]


def variables_of(container):
    """Kubernetes reads `$$` as `$`."""
    return {each["name"]: each["value"].replace("$$", "$") for each in container["env"] or ()}


def test_the_chart_passes_helms_lint_and_has_the_packages_version(helm):
    done = helm("lint", "--strict")
    assert done.returncode == 0, done.stdout
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("turngate")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"image": {"repository": ""}}, "image.repository"),
        ({"secrets": []}, "TURNGATE_DATABASE_URL"),
        ({"worker": {"replica": 3}}, "replica"),
    ],
)
def test_a_missing_or_misspelt_value_is_named(helm, changes, named):
    done = helm("template", "turngate", **changes)
    assert (done.returncode, named in done.stderr) == (1, True), done.stderr


def test_a_deploy_migrates_first_and_gives_each_pod_time_to_drain(helm):
    objects = rendered(helm)
    hooks = objects["Job", "turngate-migrate"]["metadata"]["annotations"]["helm.sh/hook"]
    assert hooks == "pre-install,pre-upgrade"
    longest = ProviderConfig.model_fields["total_seconds"].default
    assert pod_of(objects, "worker")["terminationGracePeriodSeconds"] > longest
    for role in ("api", "worker"):
        labels = template_of(objects, role)["metadata"]["labels"]
        budget = objects["PodDisruptionBudget", f"turngate-{role}"]["spec"]
        assert budget["selector"]["matchLabels"].items() <= labels.items()
        service = objects["Service", "turngate-api"]["spec"]
        assert (service["selector"].items() <= labels.items()) == (role == "api")


def test_the_workers_can_stay_on_the_last_release_while_the_api_moves(helm):
    objects = rendered(helm, image={"tag": "new"}, worker={"imageTag": "old"})
    images = [pod_of(objects, role)["containers"][0]["image"] for role in ROLES]
    assert [image.rpartition(":")[2] for image in images] == ["new", "new", "old"]


def test_secrets_are_only_referred_to_and_only_a_sandboxs_worker_is_less_confined(helm):
    objects = rendered(helm, worker={"sandbox": True})
    assert "Secret" not in {kind for kind, _ in objects}
    found = {}
    for role in ROLES:
        [container] = pod_of(objects, role)["containers"]
        secrets = [each["secretRef"]["name"] for each in container["envFrom"]]
        found[role] = (secrets, container["securityContext"]["seccompProfile"]["type"])
    assert found == {
        "migrate": (["turngate"], "RuntimeDefault"),
        "api": (["turngate", "turngate-admin"], "RuntimeDefault"),
        "worker": (["turngate", "turngate-providers"], "Unconfined"),
    }
    assert "Unconfined" not in str(rendered(helm))


def test_the_operators_text_arrives_as_it_was_written(helm):
    config = '  # {{ .Release.Name }} é\n---\ndefault_model = "a: b"\t\n\n'
    objects = rendered(helm, config=config, env={"A": "$(B) no: 'x'", "B": 10_000_000, "C": False})
    assert {config_of(objects, role) for role in ROLES} == {config}
    [container] = pod_of(objects, "worker")["containers"]
    assert variables_of(container).items() >= {
        ("A", "$(B) no: 'x'"),
        ("B", "10000000"),
        ("C", "false"),
    }


async def test_its_commands_variables_and_probes_work_as_plain_processes(deploy, helm):
    app = await deploy(worker=False)
    objects = await asyncio.to_thread(rendered, helm, config=app.config_file.read_text())
    app.config_file.write_text(config_of(objects, "migrate"))
    await app.sql(f"CREATE DATABASE {app.name}_empty")
    url = with_database(app.env["TURNGATE_DATABASE_URL"], f"{app.name}_empty")
    app.env["TURNGATE_DATABASE_URL"] = url
    [migrate], [api], [worker] = (pod_of(objects, role)["containers"] for role in ROLES)
    (misspelt := app.folder / "misspelt.toml").write_text('defualt_model = "sim"')
    status, _, error = await app.cli(*migrate["args"], TURNGATE_CONFIG=str(misspelt))
    assert status and "defualt_model" in error
    assert (await app.cli(*migrate["args"]))[0] == 0
    for container in (worker, api):
        variables = variables_of(container)
        assert {name[9:].lower() for name in variables} <= set(Settings.model_fields)
        listening = {int(v.split(":")[1]) for name, v in variables.items() if "LISTEN" in name}
        assert listening == {port["containerPort"] for port in container["ports"]}
        process = await app.spawn(*container["args"])
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            path = container[probe]["httpGet"]["path"]
            await until(lambda port=process.ops_port, path=path: answers(port, path))
    app.env["TURNGATE_ADDRESS"] = process.address
    app.admin = app.connect(ADMIN_KEY)
    app.client = await app.new_account("acme", 10**6)
    assert (await app.run("Hello")).output == "Hello"

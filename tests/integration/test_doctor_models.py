"""`turngate doctor --models`."""

import re

from support.deployment import model
from support.providers import APIS
from turngate.testing import Call, Fault, Reply, Tokens


def behave(request):
    if request.model == "refused":
        return Fault("auth")
    if request.model == "chatty" or request.last.role == "tool":
        return Reply(f"It is {request.last.text}", usage=Tokens(100, 10))
    return Reply(calls=[Call("get_door_code", {"door": "front"})], usage=Tokens(100, 10))


async def test_each_model_makes_a_tool_round_trip_and_failures_and_costs_are_reported(deploy):
    app = await deploy()
    providers = {api: {"api": api, "base_url": app.sim.url} for api in APIS}
    models = {api: model(provider=api, reasoning_effort="low") for api in APIS}
    app.configure(providers=providers, models=models | {"refused": model(), "chatty": model()})
    app.sim.respond, app.sim.is_verified = behave, False
    await app.cli("doctor")
    assert app.sim.requests == []

    status, out, _ = await app.cli("doctor", "--models")
    verdicts = {
        name: (mark, said) for mark, name, said in re.findall(r"(\w+) +model (\S+): (.*)", out)
    }
    for name in ("sim", *APIS):
        assert verdicts[name] == (
            "ok",
            "it called a tool and answered with its result; it cost $0.000300",
        )
    assert verdicts["refused"][0] == verdicts["chatty"][0] == "FAIL"
    assert "failed as credentials (401" in verdicts["refused"][1]
    assert "did not call the tool" in verdicts["chatty"][1]
    assert (status, out.splitlines()[-1]) == (1, "The model calls cost $0.001350 in all.")
    assert await app.usage() == []
    app.sim.requests.clear()

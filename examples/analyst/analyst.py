"""An agent that works on your CSV file in a sandbox, and gives you a file back.

    python examples/analyst/analyst.py examples/analyst/sales.csv
    python examples/analyst/analyst.py sales.csv --real --task "Which region grows faster?"

It starts a Turngate of its own. The model is simulated, and always summarises the columns. With
`--real` it is the one in `turngate.toml`, which needs ANTHROPIC_API_KEY unless you change it.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from turngate.client import Client, File, TurnFailed, TurngateError, pb
from turngate.contracts.errors import SetupError
from turngate.contracts.proxies import loopback_exemption
from turngate.testing import Call, DevServer, Reply, Simulator

CONFIG = Path(__file__).resolve().parent / "turngate.toml"
INSTRUCTIONS = (
    "You are a data analyst. Work on the attached file in the shell, write your result to a new "
    "file, and give it to the user with share_file. Then say in a sentence what you found."
)


def analyse(client, table, task, out):
    """This is all that a backend of your own would need."""
    session = client.create_session(instructions=INSTRUCTIONS, tools=["workbench"])
    run = session.start([task, File(table.read_bytes(), table.name)])
    for update in run:
        print(update.delta, end="", flush=True)
        if update.event.HasField("tool_called"):
            print(f"[{update.event.tool_called.name} {update.event.tool_called.arguments_json}]")
        for part in update.event.tool_finished.result.content:
            if part.artifact.name:
                request = pb.GetArtifactRequest(artifact_id=part.artifact.id)
                save(client.call(client.turns.GetArtifact, request).url, out / part.artifact.name)
    run.result()
    print()


def save(url, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with urllib.request.urlopen(url) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file)
    print(f"[saved {path}]")


def simulated(request):
    said = request.last.text
    if request.last.role == "user":
        name = json.loads(re.search(r'File ("(?:[^"\\]|\\.)*")', said)[1])
        figures = "summary -a field_type,null_count,distinct_count,sum,mean,min,max"
        command = f"mlr --csv {figures} < {shlex.quote(name)} > /tmp/out && mv /tmp/out summary.csv"
        return Reply(calls=[Call("shell", {"command": command})])
    if said.startswith("[no output]"):
        return Reply(calls=[Call("share_file", {"path": "summary.csv"})])
    is_shared = any("The user now has" in message.text for message in request.messages)
    return "I have summarised each column." if is_shared else f"I could not read it: {said}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", type=Path)
    parser.add_argument("--task", default="Summarise each column of this table.")
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    options.table.stat()
    os.environ.update(loopback_exemption())
    with ExitStack() as stack:
        folder, config = Path(stack.enter_context(tempfile.TemporaryDirectory())), CONFIG
        if not options.real:
            simulator = stack.enter_context(Simulator())
            simulator.respond = simulated
            sandboxes = re.sub(r"^default_model.*", "", CONFIG.read_text(), flags=re.MULTILINE)
            (config := folder / "turngate.toml").write_text(simulator.config() + sandboxes)
        print("Starting Postgres, Temporal, S3 and Turngate...", file=sys.stderr)
        server = stack.enter_context(DevServer(folder / "data", config))
        client = stack.enter_context(Client(server.address, server.api_key))
        analyse(client, options.table, options.task, options.out)


if __name__ == "__main__":
    try:
        main()
    except (SetupError, TurnFailed, TurngateError, OSError) as error:
        sys.exit(f"analyst: {error}")

"""Have an agent look at a page, and save the screenshots that it took.

turngate dev --config examples/browser/turngate.toml
python examples/browser/agent.py https://example.com
"""

import sys
import urllib.request

from turngate.client import Client, pb

with Client() as client:
    session = client.create_session(
        instructions="You drive a browser. Take a screenshot of what you describe.",
        tools=["browser"],
        on_approval=lambda action: input(f"Run {action.call.arguments_json}? [y/N] ") == "y",
    )
    run = session.start(f"Open {sys.argv[1]} and tell me what is on it.")
    for update in run:
        print(update.delta, end="", flush=True)
        for part in update.event.tool_finished.result.content:
            if (
                part.artifact.media_type.startswith("image/")
                and not part.artifact.unavailable_reason
            ):
                request = pb.GetArtifactRequest(artifact_id=part.artifact.id)
                name = f"{part.artifact.id}.{part.artifact.media_type.removeprefix('image/')}"
                urllib.request.urlretrieve(client.call(client.turns.GetArtifact, request).url, name)
                print(f"\nSaved {name}")
    run.result()

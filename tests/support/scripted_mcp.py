"""An MCP server without the SDK, so that it can break the protocol.

A call's arguments are the script for its reply. Run as a program, it serves stdio.
"""

import asyncio
import json
import os
import sys

ACT = {"name": "act", "inputSchema": {"type": "object"}}
MODERN = "2026-07-28"


def reply_to(request, tools=(ACT,), instructions=None, modern=False):
    params = request.get("params", {})
    about = {"capabilities": {"tools": {}}, "instructions": instructions}
    complete = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if modern else {}
    match request["method"]:
        case "server/discover" if modern:
            members = {"result": {"supportedVersions": [MODERN], **about, **complete}}
        case "initialize":
            server = {"name": "scripted", "version": "1"}
            members = {"result": {"protocolVersion": "2025-06-18", "serverInfo": server, **about}}
        case "tools/list":
            members = {"result": {"tools": list(tools), **complete}}
        case "tools/call":
            members = params["arguments"].get("reply", {"result": {"content": []}})
        case _:
            members = {"error": {"code": -32601, "message": "No such method"}}
    text = json.dumps({"jsonrpc": "2.0", "id": request["id"], **members})
    return text.replace("HALF_AN_EMOJI", "\\ud83d")


class ScriptedHttpServer:
    def __init__(self, **about):
        self.about = about
        self.calls = []
        # While this is set, every request gets it as its status.
        self.status = None
        self.release = asyncio.Event()

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/mcp"

    def stop_listening(self):
        self._server.close()

    async def _serve(self, reader, writer):
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            if head.startswith("post"):
                length = int(head.partition("content-length:")[2].split()[0])
                writer.write(await self._answer(json.loads(await reader.readexactly(length))))
            else:
                writer.write(_response(405))
        except asyncio.IncompleteReadError:
            pass
        finally:
            writer.close()

    async def _answer(self, request):
        if self.status or "id" not in request:
            return _response(self.status or 202)
        body = reply_to(request, **self.about)
        if request["method"] != "tools/call":
            session = {"Mcp-Session-Id": "one"} if request["method"] == "initialize" else {}
            return _response(200, body, session)
        self.calls.append(request["params"])
        script = request["params"]["arguments"]
        if "requestState" in request["params"] and "then" in script:
            script = script["then"]
            body = reply_to(request | {"params": {"arguments": script}})
        if script.get("wait"):
            await self.release.wait()
        if script.get("stop_listening"):
            self.stop_listening()
        if script.get("hang_up"):
            return b""
        body = script.get("body", "REPLY").replace("REPLY", body)
        return _response(script.get("status", 200), body, script.get("headers", {}))


def _response(status, body="", headers=None):
    usual = {"Content-Type": "application/json", "Content-Length": len(body), "Connection": "close"}
    lines = "".join(f"{name}: {value}\r\n" for name, value in (usual | (headers or {})).items())
    return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n{body}".encode()


def serve_stdio():
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            script = request.get("params", {}).get("arguments", {})
            if not script.get("hang_up"):
                print(reply_to(request), flush=True)
            if script.get("hang_up") or script.get("then_exit"):
                os._exit(1)


if __name__ == "__main__":
    serve_stdio()

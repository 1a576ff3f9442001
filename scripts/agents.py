"""Has real coding agents make a tool round trip through `mtp-jax serve`.

    npm install --prefix FOLDER @openai/codex opencode-ai @qwen-code/qwen-code
    python scripts/agents.py FOLDER

The agents try to reach their makers, so everything runs in a network namespace that has nothing but
loopback, with a new home folder. Each agent gets the set-up that docs/agents.md gives for it.

The demo cannot choose a call, so a proxy does that. It narrows one of the agent's tools to fixed
arguments, requires that tool, and shortens the answers. It leaves the rest of a request as it is.
"""

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import httpx

ROOT = Path(__file__).parents[1]
TEMPLATE = ROOT / "tests/published/Qwen3.6-27B/chat_template.jinja"
PROXY_PORT = 8000  # The one that the docs name.
SERVER = "http://127.0.0.1:8001"
KEY = "my-key"
COMMAND = "cat word.txt"
LAST_WORDS = "I have read it."
Json = dict[str, Any]


class Agent(NamedTuple):
    heading: str  # Of its section in the docs.
    arguments: list[str]  # They let it run one command without asking.
    tool: str
    call: Json


AGENTS = {
    "codex": Agent(
        "Codex",
        ["exec", "--skip-git-repo-check"],
        "exec_command",
        {"cmd": COMMAND},
    ),
    "opencode": Agent("opencode", ["run"], "bash", {"command": COMMAND}),
    "qwen": Agent("Qwen Code", ["--yolo"], "run_shell_command", {"command": COMMAND}),
}


class Proxy(ThreadingHTTPServer):
    def __init__(self, agent: Agent, word: str) -> None:
        super().__init__(("127.0.0.1", PROXY_PORT), _Handler)
        self.agent = agent
        self.word = word  # The model can learn it only from the tool's result.
        self.requests: list[Json] = []
        self.refusals: list[str] = []

    def steered(self, body: Json) -> Json:
        body = body | {"thinking_token_budget": 4}
        functions = [tool.get("function", tool) for tool in body.get("tools") or ()]
        chosen = [function for function in functions if function.get("name") == self.agent.tool]
        if self.word in json.dumps(body) or not chosen:
            return body | {"tool_choice": "none", "structured_outputs": {"choice": [LAST_WORDS]}}
        fixed = {key: {"const": value} for key, value in self.agent.call.items()}
        chosen[0]["parameters"] = {"type": "object", "properties": fixed, "required": list(fixed)}
        name = {"name": self.agent.tool}
        choice = name if "input" in body else {"function": name}
        return body | {"tool_choice": {"type": "function", **choice}}


class _Handler(BaseHTTPRequestHandler):
    server: Proxy

    def do_GET(self) -> None:
        self._forward(None)

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append(json.loads(raw))
        self._forward(self.server.steered(json.loads(raw)))

    def _forward(self, body: Json | None) -> None:
        headers = {"authorization": self.headers.get("authorization", "")}
        reply = httpx.request(
            self.command, SERVER + self.path, json=body, headers=headers, timeout=600
        )
        if reply.is_error:
            self.server.refusals.append(f"{self.path}: {reply.text}")
        self.send_response(reply.status_code)
        self.send_header("content-type", reply.headers["content-type"])
        self.end_headers()
        self.wfile.write(reply.content)

    def log_message(self, *_: object) -> None:
        pass


def documented_setup(heading: str) -> str:
    """The section's shell commands. The last one starts the agent."""
    page = (ROOT / "docs/agents.md").read_text()
    return re.findall(rf"## {heading}\n.*?```sh\n(.*?)\n```", page, re.DOTALL)[0]


def round_trip(name: str, programs: Path, save: Path | None) -> bool:
    agent = AGENTS[name]
    word = secrets.token_hex(8)
    with Proxy(agent, word) as proxy, tempfile.TemporaryDirectory() as home:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        Path(home, "word.txt").write_text(word)
        script = documented_setup(agent.heading) + ' "$@"'
        ran = subprocess.run(
            ["sh", "-ec", script, name, *agent.arguments, "Read word.txt."],
            cwd=home,
            env={"HOME": home, "PATH": f"{programs}:{os.environ['PATH']}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        proxy.shutdown()
    if save:
        (save / f"{name}.json").write_text(json.dumps(proxy.requests, indent=1))
    has_result = any(word in json.dumps(request) for request in proxy.requests)
    passed = has_result and LAST_WORDS in ran.stdout and not (ran.returncode or proxy.refusals)
    print(f"{name}: {'passed' if passed else 'FAILED'}, in {len(proxy.requests)} requests")
    if not passed:
        print(*proxy.refusals[:3], ran.stdout[-1000:], ran.stderr[-1000:], sep="\n")
    return passed


@contextmanager
def server() -> Iterator[None]:
    command = [sys.executable, "-m", "mtp_jax", "serve", "--port", SERVER.rpartition(":")[2]]
    command += ["--served-model-name", "qwen", "--api-key", KEY, "--chat-template", str(TEMPLATE)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            assert child.stderr is not None
            if not any("Ready at" in line for line in child.stderr):
                sys.exit("the server did not start")
            threading.Thread(target=child.stderr.read, daemon=True).start()
            yield
        finally:
            child.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description="Run coding agents against the demo's server.")
    parser.add_argument("folder", type=Path, help="Where npm installed the agents.")
    parser.add_argument("--agent", action="append", choices=AGENTS, help="Default: all of them.")
    parser.add_argument("--save", type=Path, help="A folder for the requests that they send.")
    arguments = parser.parse_args()
    if subprocess.check_output(["ip", "-oneline", "link", "show", "up"]):
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    programs = arguments.folder.resolve() / "node_modules/.bin"
    with server():
        results = [round_trip(name, programs, arguments.save) for name in arguments.agent or AGENTS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

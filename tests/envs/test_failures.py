"""What an episode gets when its tool, its Env or its server fails, and servers of other kinds."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.envs.bare_server import answer
from tests.envs_support import BARE, TASK, call, make_tokenizer, one, results, run_episodes
from trimtab import Env, Reply, TrimtabError


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return make_tokenizer(tiny())


class Handler(BaseHTTPRequestHandler):
    """The bare server over HTTP. A call may ask for a `status`, with or without the protocol's error, or be dropped."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        arguments = request.get("params", {}).get("arguments", {})
        status, how = arguments.pop("status", 200), arguments.get("how")
        if how == "drop":
            return
        if how == "stop listening":
            self.server.shutdown()
            self.server.socket.close()
        if "id" not in request:
            status, body = 202, ""
        elif how == "gateway":
            body = '{"error": "No backend"}'
        else:
            body = json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer(request, self.path[1:])})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize("protocol", ["handshake", "2026-07-28"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_errors_and_structured_results_read_alike_on_each_transport_and_protocol(tokenizer, url, transport, protocol):
    server = url + protocol if transport == "http" else BARE | {"args": [*BARE["args"], protocol]}
    contents = {}, {"content": []}, {"content": [{"type": "text", "text": ""}]}
    script = [call("act", how="raise"), *(call("act", result=c | {"structuredContent": {"n": 1}}) for c in contents)]
    (episode,) = run_episodes(tokenizer, script, env={"tools": server}, reward=one)
    assert results(episode) == ["Error: It broke", *['{"n": 1}'] * 3]
    assert (episode.reward, episode.tool_errors) == (1, 1)


def test_a_call_that_breaks_a_server_counts_as_worst_and_an_outage_is_unscored(tokenizer, url):
    calls = [{"how": "raise", "status": 500}, {"how": "drop"}, {"how": "raise", "status": 429}]
    calls += [{"how": "gateway", "status": status} for status in (404, 500, 503)]
    episodes = run_episodes(
        tokenizer, *([call("act", **arguments)] for arguments in calls), env={"tools": f"{url}handshake"}, reward=one
    )
    assert [episode.reward for episode in episodes] == [1, 0, None, None, None, None]
    assert [len(episode.sequences) for episode in episodes] == [1, 1, 0, 0, 0, 0]
    assert "HTTP status 503" in episodes[-1].error


def test_a_server_that_can_no_longer_be_reached_leaves_the_episode_unscored(tokenizer, url, monkeypatch):
    monkeypatch.setattr("trimtab.rollout.agent_loop.AgentLoop.check_failures", lambda *_: None)
    script = [call("act", how="stop listening"), call("act", how="count")]
    (episode,) = run_episodes(tokenizer, script, env={"tools": f"{url}handshake"}, reward=one)
    assert (episode.reward, episode.sequences, len(episode.turns)) == (None, (), 2)


class Penalties(Env):
    async def reset(self, row):
        return "Go"

    async def step(self, message):
        text = message["content"]
        return Reply(done=True) if text == "Done" else Reply("More", reward=float(text))


def test_crashing_an_env_undoes_no_penalty(tokenizer):
    scripts = ["2"], ["-1"], ["crash"], ["-3", "crash"], ["nan"]
    episodes = run_episodes(tokenizer, *scripts, env={"use": Penalties})
    assert [episode.reward for episode in episodes] == [2, -1, -3, -3, -3]
    assert episodes[2].sequences[0].loss_mask.sum() == len(episodes[2].completion.ids) > 0


def test_making_a_tool_fail_escapes_no_penalty_of_that_tool(tokenizer):
    async def spend(amount: str) -> Reply:
        return Reply("Spent", reward=-float(amount))

    episodes = run_episodes(
        tokenizer, [call("spend", amount="2")], [call("spend", amount="much")], [], env={"tools": spend}
    )
    assert [episode.reward for episode in episodes] == [-2, -2, 0]
    assert "ValueError" in results(episodes[1])[0]


def test_tools_of_one_name_on_two_servers_are_told_apart(tokenizer):
    script = [call("left_start", at=5), call("left_act", how="count"), call("server2_act", how="count")]
    servers = [BARE | {"env": {"TITLE": title}} for title in ("left", "")]
    (episode,) = run_episodes(tokenizer, script, env={"tools": servers}, reward=one)
    assert results(episode) == ["At 5", "6", "1"]


@pytest.mark.parametrize("config", [{"allowed_tools": ["a*", "grade"]}, {"disallowed_tools": ["oth*"]}])
def test_a_hud_tasks_agent_config_applies(tokenizer, config):
    config = config | {"system_prompt": "Be brief", "append_setup_output": False, "initial_screenshot": None}
    (episode,) = run_episodes(tokenizer, [call("other")], rows=[TASK | {"agent_config": json.dumps(config)}])
    assert [message["content"] for message in episode.messages[:2]] == ["Be brief", "Count"]
    assert results(episode) == ["Error: there is no tool named 'other'. The tools are: act."]


def test_a_hud_task_may_be_graded_by_subscores_and_has_no_unknown_setting(tokenizer):
    grade = {"subscores": {"a": 1, "b": 0.5, "unweighted": 9}, "weights": {"a": 0.25, "b": 2}}
    evaluate = {"name": "grade", "arguments": {"result": {"content": [], "structuredContent": grade}}}
    assert run_episodes(tokenizer, [], rows=[TASK | {"evaluate_tool": evaluate}])[0].reward == 1.25
    with pytest.raises(TrimtabError, match=r"row 1: agent_config has the unknown key allowed_tool\. Did you mean"):
        run_episodes(tokenizer, [], rows=[TASK | {"agent_config": {"allowed_tool": []}}])


@pytest.mark.parametrize(("given", "reward", "warns"), [(None, None, True), (0.0, None, False), (None, one, False)])
def test_an_env_that_gives_no_reward_is_named_if_nothing_else_scores(tokenizer, caplog, given, reward, warns):
    class Quiet(Env):
        async def reset(self, row):
            return "Say a word"

        async def step(self, message):
            return Reply(reward=given, done=True)

    episodes = run_episodes(tokenizer, ["a"], ["b"], env={"use": Quiet}, reward=reward)
    assert [episode.reward for episode in episodes] == [float(reward is one)] * 2
    assert caplog.text.count("The environment has given no reward in 2 episodes") == warns

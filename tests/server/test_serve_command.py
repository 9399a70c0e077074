import base64
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import trimtab
from tests.images_support import noise, saved
from trimtab.cli import main
from trimtab.core.listening import listen


@contextmanager
def serving(*arguments, key="none"):
    command = [sys.executable, "-m", "trimtab", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())
            assert url, process.stderr.read()
            with openai.OpenAI(base_url=url[0], api_key=key, max_retries=0) as client:
                yield process, client
        finally:
            process.kill()


def ask(client, content, **fields):
    return client.chat.completions.create(model="mine", messages=[{"role": "user", "content": content}], **fields)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--host", "0.0.0.0"], "--host: other machines could reach 0.0.0.0"),
        (["--host", ""], "needs a key"),
        (["--api-key", ""], "--api-key: a key must be"),
        (["--api-key", "clé"], "ASCII"),
        (["--port", "70000"], "--port: 70000 is not a valid port"),
        (["--port", "BUSY"], "--port: cannot listen on"),
        (["--max-queue", "-1"], "--max-queue"),
        (["optimizer.lr=1"], "optimizer.lr"),
        (["run.seed=1"], "Give a seed in each request"),
    ],
)
def test_a_bad_command_is_refused(tiny, capsys, monkeypatch, arguments, words):
    monkeypatch.setenv("TRIMTAB_API_KEY", "")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with listen("127.0.0.1", 0) as busy, pytest.raises(SystemExit) as ended:
        main(["serve", str(tiny()), *(str(busy.getsockname()[1]) if word == "BUSY" else word for word in arguments)])
    assert ended.value.code == 2 and words in capsys.readouterr().err


@pytest.mark.slow
def test_a_served_run_answers_as_transformers_does_with_its_model(recipe, monkeypatch):
    trimtab.train(recipe(chat={"system": "Be brief."}, tuning={"method": "full"}, sampling={"max_new_tokens": 11}))
    words, model = AutoTokenizer.from_pretrained("run/model"), AutoModelForCausalLM.from_pretrained("run/model")
    questions = [f"What is {'1 + ' * n}1?" for n in range(6)]
    monkeypatch.setenv("TRIMTAB_API_KEY", "secret")
    with serving("run", key="secret") as (process, client), ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda text: ask(client, text, temperature=0, logprobs=True), questions))
        with pytest.raises(openai.AuthenticationError):
            ask(client.with_options(api_key="wrong"), "Hi")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert not re.search("Traceback|secret|What is", process.stderr.read())
    for question, answer in zip(questions, answers, strict=True):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        inputs = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        options = {"max_new_tokens": 11, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        stock = model.generate(**inputs, **options)
        expected = torch.cat(stock.logits).log_softmax(-1).amax(-1).tolist()
        found = [token.logprob for token in answer.choices[0].logprobs.content]
        assert (answer.usage.completion_tokens, answer.usage.total_tokens) == (len(expected), stock.sequences.shape[1])
        assert found == pytest.approx(expected[: len(found)], abs=1e-3)


@pytest.mark.slow
def test_a_vision_model_sees_its_image_and_sigterm_tells_the_open_streams(tiny):
    def picture(seed):
        url = f"data:image/png;base64,{base64.b64encode(saved(noise(seed=seed))).decode()}"
        return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]

    with serving(tiny("qwen2_5_vl"), "resources.parallel_episodes=1") as (process, client):
        answers = [ask(client, picture(seed), max_tokens=4, logprobs=True).choices[0].logprobs for seed in (0, 0, 1)]
        assert answers[0] == answers[1] != answers[2]
        stream = ask(client, "Hi", stream=True, n=128, temperature=1)
        process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_a_prompt_limit_gives_a_longrope_model_its_long_context(tiny, tmp_path):
    config = AutoConfig.from_pretrained(tiny("phi3"))
    half = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads) // 2
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * half, "long_factor": [4.0] * half}
    config.update({"original_max_position_embeddings": 64, "max_position_embeddings": 512})
    config.rope_parameters |= rope | {"original_max_position_embeddings": 64}
    config.save_pretrained(folder := shutil.copytree(tiny("phi3"), tmp_path / "long"))
    with serving(folder, "data.max_prompt_tokens=300", "sampling.max_new_tokens=4") as (_, client):
        assert [model.max_model_len for model in client.models.list()] == [304]
        answer = ask(client, "a b " * 30, max_tokens=1, logprobs=True)
    chat = [{"role": "user", "content": "a b " * 30}]
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    expected = AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert answer.usage.prompt_tokens > 64
    assert answer.choices[0].logprobs.content[0].logprob == pytest.approx(expected, abs=1e-3)

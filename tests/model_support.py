"""Policies to test, and the slow, obvious reference that they are compared with."""

import asyncio

import numpy as np
import peft
import torch

from benchmarks.stock_forward import prompt_with_images as prompt_with_images
from benchmarks.stock_forward import stock_distributions
from benchmarks.stock_forward import stock_logprobs as stock_logprobs
from trimtab.core.records import LearnerConfig, Sample
from trimtab.core.settings import LearnerSettings, SamplerSettings
from trimtab.job.defaults import resolve_lora_config
from trimtab.learner.learner import LocalLearner
from trimtab.learner.offload import make_host_store
from trimtab.learner.schedule import LRSchedule
from trimtab.models.files import locate_model
from trimtab.models.loading import load_policy
from trimtab.models.spec import auto_model_class, read_model_spec
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.engine import BuiltinSampler
from trimtab.sampler.sequence import StopCriteria


def make_policy(folder, longest=256, trained=True, paths_off=(), **tuning):
    files = locate_model(str(folder), None)
    spec = read_model_spec(files, False, paths_off)
    tuning = resolve_lora_config(TuningConfig(**{"dtype": "float32"} | tuning), files)
    policy = load_policy(files, spec, tuning, device="cpu", seed=0, longest=longest)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in policy.trainable().items():
        if trained and "lora_B" in name:  # At its start of zero, an adapter could be ignored unnoticed.
            parameter.data.normal_(std=0.05, generator=generator)
    return policy


def make_learner(
    policy, budget=4096, checkpointing=False, offload=(), make_store=make_host_store, config=None, **optimizer
):
    settings = LearnerSettings(micro_batch_tokens=budget, checkpointing=checkpointing, offload=offload)
    schedule = LRSchedule(OptimizerConfig(**{"lr": 1e-2} | optimizer))
    return LocalLearner(policy, schedule, settings, config or LearnerConfig(keep_reference=True), make_store)


def make_sampler(policy, rows=64, budget=4096, end_ids=(2,), decode=str, graphs=False, cache=None, copy=True):
    settings = SamplerSettings(
        micro_batch_tokens=budget, parallel_episodes=rows, cache_tokens=cache, sampling_copy=copy
    )
    return BuiltinSampler(policy, StopCriteria(end_ids, decode), settings, graphs=graphs)


def generate(sampler, requests):
    async def all_of_them():
        return await asyncio.gather(*map(sampler.generate, requests))

    return asyncio.run(all_of_them())


def stock_twin(folder, policy):
    """transformers' and peft's own forward, with the policy's weights."""
    model = auto_model_class(policy.model.config).from_pretrained(folder, attn_implementation="eager")
    if policy.has_adapter:
        model = peft.get_peft_model(model, policy.tuned.peft_config["default"])
    model.load_state_dict(policy.tuned.state_dict())
    for name, weight in model.named_parameters():
        weight.requires_grad = policy.tuned.get_parameter(name).requires_grad
    return model.eval()


@torch.no_grad()
def assert_stock_agrees(stock, asked, completions):
    for request, completion in zip(asked, completions, strict=True):
        ids = np.concatenate([request.prompt, completion.ids])
        rows = stock_distributions(stock, ids, request.sampling_params.temperature, request.images)
        rows = rows[len(request.prompt) - 1 :]
        np.testing.assert_allclose(completion.logprobs, rows[range(len(rows)), completion.ids], atol=2e-4)
        np.testing.assert_allclose(completion.entropies, -(rows * rows.exp()).sum(-1), atol=2e-4)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}


def assert_same_gradients(found, expected, tolerance=1e-4):
    scale = max(gradient.abs().max() for gradient in expected.values())
    assert scale > 0
    for name in found.keys() | expected.keys():
        difference = found.get(name, 0) - expected.get(name, 0)
        assert difference.abs().max() <= tolerance * scale, name


def group_samples(seed=0, prompts=(14, 9), completions=(12, 5, 1, 12)):
    """Groups whose prompts begin alike, and are longer than any tiny model's window."""
    draw = np.random.default_rng(seed).integers
    lead = draw(3, 260, 4)
    samples = []
    for size in prompts:
        prompt = np.concatenate([lead, draw(3, 260, size)])
        for length in completions:
            ids = np.concatenate([prompt, draw(3, 260, length)])
            samples.append(Sample(ids, np.arange(len(ids)) >= len(prompt)))
    return samples


def padded_pass(model, samples, temperature=1.0):
    """One stock forward over a padded batch, with all its logits.

    For each sample's learned tokens: their log-probabilities, the entropies, and the last hidden states.
    """
    ids = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(sample.ids) for sample in samples], batch_first=True)
    real = torch.arange(ids.shape[1]) < torch.tensor([len(sample.ids) for sample in samples])[:, None]
    output = model(input_ids=ids, attention_mask=real.long(), output_hidden_states=True)
    choices = torch.distributions.Categorical(logits=output.logits[:, :-1].float() / temperature)
    every = choices.log_prob(ids[:, 1:]), choices.entropy(), output.hidden_states[-1]
    return [[row[np.flatnonzero(s.loss_mask[1:])] for row, s in zip(rows, samples, strict=True)] for rows in every]


def recorded(learner):
    """A list that gains, at each update, the weights that it began with and their gradients."""
    updates, step = [], learner.optimizer.step

    def record(rate):
        kinds = learner.weights(), learner.optimizer.gradients
        updates.append([{name: tensor.detach().clone() for name, tensor in kind.items()} for kind in kinds])
        step(rate)

    learner.optimizer.step = record
    return updates


def set_weights(model, weights):
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    model.zero_grad()

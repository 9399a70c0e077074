"""Greedy answers by full forward passes of a stock model."""

import torch
from transformers import AutoTokenizer


def greedy_answers(model, folder, prompts, system=None, new_tokens=6):
    tokenizer, answers = AutoTokenizer.from_pretrained(folder), []
    for text in prompts:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": text})
        prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        new = []
        while len(new) < new_tokens and tokenizer.eos_token_id not in new:
            with torch.no_grad():
                new.append(int(model(input_ids=torch.tensor([prompt + new])).logits[0, -1].argmax()))
        answers.append(tokenizer.decode(new, skip_special_tokens=True))
    return answers

"""Greedy decoding with a small Llama, plainly and as a graph. The weights are random, so nothing is downloaded."""

import time

import torch
import transformers

import fastlaunch

TOKENS = 50
config = transformers.LlamaConfig(hidden_size=512, intermediate_size=2048, num_hidden_layers=8, num_attention_heads=8)
with torch.device("cuda"):
    plain = transformers.LlamaForCausalLM(config).bfloat16().eval()
graphed = fastlaunch.graph(plain)  # the one line


@torch.no_grad()
def decode(model):
    cache, tokens = transformers.StaticCache(config, 64), [torch.tensor([[1, 2, 3]], device="cuda")]
    for _ in range(TOKENS):
        logits = model(input_ids=tokens[-1], past_key_values=cache, use_cache=True).logits
        tokens.append(logits[:, -1:].argmax(-1))
    return torch.cat(tokens, 1).tolist()


for name, model in {"plain": plain, "graphed": graphed}.items():
    for _ in range(4):  # the first requests record
        start = time.perf_counter()
        decode(model)
    print(f"{name}: {TOKENS / (time.perf_counter() - start):.0f} tokens a second")
assert decode(graphed) == decode(plain) and fastlaunch.stats(graphed).fast

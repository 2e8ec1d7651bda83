"""The models that are timed, and greedy decoding. Weights are random, in bf16."""

import gc

import pytest

LAYERS, VOCABULARY, PROMPT, TOKENS = 16, 32000, 16, 24


def _build(model_class, config):
    import torch

    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"):
        return model_class(config).bfloat16().eval()


def llama(liger=True):
    transformers = pytest.importorskip("transformers")
    if liger:
        pytest.importorskip("liger_kernel.transformers").apply_liger_kernel_to_llama()
    elif "liger" in transformers.models.llama.modeling_llama.LlamaRMSNorm.__module__:
        pytest.skip("Liger has already patched transformers")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    return _build(
        transformers.LlamaForCausalLM,
        transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **sizes),
    )


def fla():
    """Each kernel keeps only its first config, so tuning takes no time and every contender runs the same binary."""
    import triton

    models = pytest.importorskip("fla.models")
    for found in gc.get_objects():
        if issubclass(type(found), triton.runtime.Autotuner):
            found.configs = found.configs[:1]
    sizes = {"hidden_size": 1024, "num_heads": 6, "head_dim": 128, "expand_v": 2}
    config = models.GatedDeltaNetConfig(vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **sizes)
    return _build(models.GatedDeltaNetForCausalLM, config)


def qwen():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    return _build(
        transformers.Qwen2ForCausalLM, transformers.Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=24, **sizes)
    )


def bert():
    transformers = pytest.importorskip("transformers")
    return _build(transformers.BertModel, transformers.BertConfig())


def resnet():
    return _build(lambda _: pytest.importorskip("torchvision.models").resnet50(), None)


def prompt(length=PROMPT, batch=1):
    import torch

    return torch.arange(batch * length, device="cuda").view(batch, length) * 37 % VOCABULARY


def static_cache(model, length=64):
    import transformers

    return transformers.StaticCache(model.config, length)


class Request:
    """The prompt has been read. Each call gives the next token's logits."""

    def __init__(self, model, cache=None, ids=None, step=None):
        self.step = step or model
        out = model(input_ids=prompt() if ids is None else ids, past_key_values=cache, use_cache=True)
        self.cache, self.ids = out.past_key_values, out.logits[:, -1:].argmax(-1)

    def __call__(self):
        logits = self.step(input_ids=self.ids, past_key_values=self.cache, use_cache=True).logits
        self.ids = logits.argmax(-1)
        return logits


def _state_of(cache):
    """The tensors of a StaticCache or of FLA's cache."""
    if hasattr(cache.layers[0], "state"):
        return [part for layer in cache.layers for part in (layer.state["recurrent_state"], *layer.state["conv_state"])]
    return [part for layer in cache.layers for part in (layer.keys, layer.values, layer.cumulative_length)]


def clone_replaced_state(cache):
    """Only FLA's cache is given new tensors by a step."""
    for layer in cache.layers:
        if hasattr(layer, "state"):
            layer.state["recurrent_state"] = layer.state["recurrent_state"].clone()
            layer.state["conv_state"] = tuple(part.clone() for part in layer.state["conv_state"])


class HandWritten:
    """A torch CUDA graph of one step on static buffers. State that the step replaces is copied back inside it."""

    def __init__(self, model, make_cache):
        import torch

        self._model, self._make_cache, self._graph = model, make_cache, torch.cuda.CUDAGraph()
        request = Request(model, make_cache())
        request()
        self._ids, self._state = request.ids.clone(), _state_of(request.cache)
        with torch.cuda.graph(self._graph):
            self._logits = model(input_ids=self._ids, past_key_values=request.cache, use_cache=True).logits
            replaced = [
                (old, new) for old, new in zip(self._state, _state_of(request.cache), strict=True) if old is not new
            ]
            if replaced:
                torch._foreach_copy_(*zip(*replaced, strict=True))
            self._ids.copy_(self._logits.argmax(-1))

    def request(self):
        request = Request(self._model, self._make_cache())
        for static, found in zip((self._ids, *self._state), (request.ids, *_state_of(request.cache)), strict=True):
            static.copy_(found)
        return lambda: self._graph.replay() or self._logits

"""Small models under vLLM's own compiler, as on a GPU: cut into pieces, each compiled by Inductor, and cached."""

import contextlib
import json
from unittest import mock

import torch
import torch.nn.functional as F
from vllm import ir
from vllm.compilation import backends
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationConfig, CompilationMode, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from engine_layers import in_vllm

PAGES = 3


def _attend(query, key, value):
    heads = (each.transpose(0, 1).float() for each in (query, key, value))
    return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(0, 1)


class _LikeCudaGraph:
    """A replay reads and writes the addresses that the piece had when it first ran at that size."""

    def __init__(self, runnable, *configs):
        self.runnable, self.captured = runnable, {}

    def __call__(self, *args):
        sizes = tuple(each for each in args if isinstance(each, int))
        inputs, results = [each for each in args if isinstance(each, torch.Tensor)], self.runnable(*args)
        first_inputs, outputs = self.captured.setdefault(sizes, (inputs, results))
        assert [each.data_ptr() for each in inputs] == [each.data_ptr() for each in first_inputs]
        for output, result in zip(outputs, results, strict=True):
            if isinstance(output, torch.Tensor):
                output.copy_(result)
        return outputs


def _config(folder, options):
    model = in_vllm._engine_config(folder).model_config
    model.enforce_eager = False
    defaults = {"custom_ops": ["none"], "compile_sizes": [], "pass_config": {"fuse_rope_kvcache_cat_mla": False}}
    compilation = CompilationConfig(mode=CompilationMode.VLLM_COMPILE, **defaults | options)
    # The CPU's platform would put a compilation without pieces in its place.
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        return VllmConfig(model_config=model, compilation_config=compilation)


class Model:
    def __init__(self, folder, options):
        self.config = _config(folder, options)
        self.inputs = [torch.zeros(64, dtype=torch.int64) for _ in range(2)]
        with (
            set_current_vllm_config(self.config),
            set_default_torch_dtype(self.config.model_config.dtype),
            in_vllm._experts_as_on_a_gpu(),
            in_vllm._keeping_unquantized_weights(),
        ):
            self.module = initialize_model(self.config)
            in_vllm._pass_over_its_own_experts(self.module)
            torch.manual_seed(0)
            for weight in self.module.parameters():
                weight.data.normal_(*((1, 0.3) if weight.dim() == 1 else (0, weight.shape[-1] ** -0.5)))
            for module in self.module.modules():
                if method := getattr(module, "quant_method", None):
                    method.process_weights_after_loading(module)
        (self.compiled,) = (each for each in self.module.modules() if "compiled" in vars(each))

    def step(self, tokens, slots, seed=0, compiled=True):
        """The hidden states, and then each layer's cache. Without `slots` it is a profiling run, which has none."""
        caches = {} if slots is None else in_vllm.give_caches(self.config, PAGES)
        torch.manual_seed(seed)
        ids, positions = (each.random_(256)[:tokens] for each in self.inputs)
        mapping = dict.fromkeys(caches, slots)
        with (
            set_current_vllm_config(self.config),
            set_forward_context(None, self.config, num_tokens=tokens, slot_mapping=mapping, skip_compiled=not compiled),
            ir.enable_torch_wrap(compiled),
            torch.inference_mode(),
        ):
            return self.module(ids, positions).clone(), *caches.values()


@contextlib.contextmanager
def models(folder, fields):
    """Gives a function that builds the model, as each start of the engine does."""

    def build(**options):
        torch._dynamo.reset()
        return Model(folder, options)

    (folder / "config.json").write_text(json.dumps(fields))
    variables = {"VLLM_CACHE_ROOT": str(folder / "cache"), "VLLM_USE_AOT_COMPILE": "1"}
    with (
        mock.patch.dict("os.environ", variables),
        mock.patch.object(FixFunctionalizationPass, "__call__"),  # It names operators of vLLM's CUDA extension.
        mock.patch.object(backends, "wrap_with_cudagraph_if_needed", _LikeCudaGraph),
        in_vllm.as_flash_attention(_attend),
    ):
        yield build

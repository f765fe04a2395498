"""The attention set, and each way to compute a case of it: PyTorch's back ends, a textbook kernel, and the library."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import emmy
from emmy import Array, Tile, testing
from emmy.bench.harness.autograd import backward_of
from emmy.bench.harness.measure import Contender

PAGE = 16  # keys
Operands = Sequence[Any]  # q, k and v. A contender's input is the index of a copy of them.


class Case(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    dim: int
    queries: int
    keys: int
    window: int | None = None
    document: int | None = None  # the length of each of those that are packed into a sequence
    is_training: bool = False  # the backward pass follows the forward one, and the results are the three gradients
    is_backward_alone: bool = False  # of a training case, only that is timed
    model: str | None = None  # whose shape it is
    sees_all: bool = False

    @property
    def causal(self) -> bool:
        return self.queries > 1 and not self.sees_all

    def __str__(self) -> str:
        kind = "decode" if not self.causal else "window" if self.window else "packed" if self.document else "causal"
        kind = "backward" if self.is_backward_alone else f"train {kind}" if self.is_training else self.model or kind
        return f"{kind} d{self.dim} b{self.batch} h{self.heads}/{self.kv_heads} n{self.keys}"


CASES = [
    *(Case(1, 16, 8, 256, n, n) for n in (512, 2048, 8192)),
    *(Case(1, 16, 8, 256, n, n, window=1024) for n in (2048, 8192)),
    *(Case(1, 16, 1, 512, n, n) for n in (512, 2048, 8192)),
    Case(2, 32, 8, 128, 8192, 8192),
    Case(2, 32, 32, 64, 8192, 8192),
    *(Case(batch, 16, 8, 256, 1, 1024) for batch in (1, 16)),
    *(Case(batch, 16, 1, 512, 1, 8192) for batch in (1, 16)),
    Case(1, 32, 8, 128, 8192, 8192, document=1000),
    Case(4, 16, 16, 64, 4096, 4096, document=300),
    *(
        Case(2, 2048 // dim, 2048 // dim, dim, 4096, 4096, is_training=True, is_backward_alone=True)
        for dim in (64, 128, 256, 512)
    ),
    Case(1, 32, 32, 128, 8192, 8192, document=1100, is_training=True),
]
_ENCODERS = {  # batch, heads, dim and length
    "ViT": (64, 16, 64, 197),
    "SigLIP": (16, 16, 72, 729),
    "BERT": (32, 12, 64, 512),
    "Whisper": (4, 20, 64, 1500),
    "Flux": (1, 24, 128, 4608),
    "SD1.5": (2, 8, 40, 4096),
    "SDXL": (2, 10, 64, 4096),
}
MODEL_CASES = [
    *(Case(b, h, h, dim, n, n, model=name, sees_all=True) for name, (b, h, dim, n) in _ENCODERS.items()),
    Case(8, 12, 12, 64, 1024, 1024, model="GPT-2"),
    Case(1, 32, 8, 128, 2048, 2048, model="Llama"),
    Case(1, 28, 4, 128, 4096, 4096, model="Qwen"),
    Case(1, 32, 32, 96, 4096, 4096, model="Phi"),
    Case(1, 16, 16, 192, 4096, 4096, model="DeepSeek"),
]


@emmy.kernel
def textbook(q: Array, k: Array, v: Array, out: Array, scale: Tile, *, BM: int = 128, BN: int = 128) -> None:
    """Causal flash attention as a paper would give it: every block is masked, and nothing is tuned."""
    for batch, head, rows in emmy.grid(q.shape[:3], tile=(None, None, BM)):
        kv_head = head // (q.shape[1] // k.shape[1])
        queries = q[batch, head, rows, :]
        acc = emmy.zeros(queries.shape)
        largest, total = emmy.full((BM, 1), -math.inf), emmy.zeros((BM, 1))
        for keys in emmy.tiles(rows.stop, BN):
            scores = queries @ k[batch, kv_head, keys, :].T * scale
            scores = emmy.where(keys.index[None, :] <= rows.index[:, None], scores, -math.inf)
            new = emmy.maximum(largest, scores.max(1, keepdims=True))
            weights, decay = emmy.exp(scores - new), emmy.exp(largest - new)
            total[...] = total * decay + weights.sum(1, keepdims=True)
            largest[...] = new
            acc *= decay
            acc += weights.to(v.dtype) @ v[batch, kv_head, keys, :]
        out[batch, head, rows, :] = (acc / total).to(out.dtype)


def by_textbook(case: Case, copies: Sequence[Operands], out: Any) -> Contender:
    return lambda copy: textbook(*copies[copy], out, case.dim**-0.5)


def by_library(case: Case, copies: Sequence[Operands], out: Any, options: Mapping[str, str]) -> Contender:
    """It is told of packed documents only by a boolean mask, which it summarises in every call."""
    mask = _mask(case, out.device) if case.document else None

    def call(copy: int) -> Any:
        with emmy.options(**options):
            return emmy.ops.attention(*copies[copy], causal=case.causal, window=case.window, mask=mask, out=out)

    return call


def by_blocks(case: Case, copies: Sequence[Operands], out: Any) -> Contender:
    """The mask is summarised before the clock runs, as FlexAttention's is, and as a model's layers share it."""
    mask = _mask(case, out.device)
    q, k, v = copies[0]
    blocks = emmy.ops.mask_blocks(mask, q.shape, k.shape, v.shape, emmy.view(out).dtype, causal=True)
    return lambda copy: emmy.ops.attention(*copies[copy], causal=True, mask=mask, blocks=blocks, out=out)


def by_segments(case: Case, copies: Sequence[Operands], out: Any) -> Contender:
    ids = _segment_ids(case, out.device)
    return lambda copy: emmy.ops.attention(*copies[copy], causal=True, segment_ids=ids, out=out)


def by_pages(case: Case, copies: Sequence[Operands], out: Any) -> Contender:
    """The keys and values are copied to pages in a random order, before the clock runs."""
    torch, count = testing.torch_on_gpu(), emmy.cdiv(case.keys, PAGE)
    order = torch.as_tensor(np.random.default_rng(0).permutation(case.batch * count), device=out.device)
    table, lengths = order.argsort().view(case.batch, count).int(), order.new_full((case.batch,), case.keys).int()

    def in_pages(x: Any) -> Any:
        whole = torch.nn.functional.pad(x, (0, 0, 0, count * PAGE - case.keys))
        return whole.unflatten(2, (count, PAGE)).transpose(1, 2).flatten(0, 1)[order].contiguous()

    paged = [(q, in_pages(k), in_pages(v)) for q, k, v in copies]
    return lambda copy: emmy.ops.attention(*paged[copy], page_table=table, kv_lengths=lengths, out=out)


def training_by_library(case: Case, copies: Sequence[Operands], grad: Any) -> Contender:
    options: dict[str, Any] = dict(causal=True, segment_ids=_segment_ids(case, grad.device) if case.document else None)

    def forward(copy: int) -> Any:
        return emmy.ops.attention(*copies[copy], **options, return_lse=True)

    results = functools.cache(forward) if case.is_backward_alone else forward
    return lambda copy: emmy.ops.attention_backward(grad, *copies[copy], *results(copy), **options)


def training_by_peer(name: str, case: Case, copies: Sequence[Operands], grad: Any) -> Contender:
    """Each call makes its own leaves, since autograd works on the stream where they were first used."""
    torch, leaves = testing.torch_on_gpu(), [copies[0]]
    forward = PEERS[name](case, leaves)

    def attend(*operands: Any) -> Any:
        leaves[0] = operands
        return forward(0)

    def call(copy: int) -> Any:
        with torch.enable_grad():
            return torch.autograd.grad(attend(*(x.detach().requires_grad_() for x in copies[copy])), leaves[0], grad)

    return backward_of(attend, copies[0], grad) if case.is_backward_alone else call


def _segment_ids(case: Case, device: Any) -> Any:
    return (testing.torch_on_gpu().arange(case.keys, device=device) // case.document).int().repeat(case.batch, 1)


def _mask(case: Case, device: Any) -> Any:
    positions = testing.torch_on_gpu().arange(case.keys, device=device)
    return sees(case, positions[:, None], positions)


def by_flash(case: Case, copies: Sequence[Operands]) -> Contender:
    """FlashAttention-2. Only the operator underneath `scaled_dot_product_attention` takes its window."""
    if case.window is None:
        return _by_back_end("FLASH_ATTENTION", case, copies)
    forward = functools.partial(
        testing.torch_on_gpu().ops.aten._flash_attention_forward, window_size_left=case.window - 1, window_size_right=0
    )

    def call(copy: int) -> Any:
        operands = [x.transpose(1, 2) for x in copies[copy]]
        return forward(*operands, None, None, case.queries, case.keys, 0.0, True, False)[0].transpose(1, 2)

    return call


def by_efficient(case: Case, copies: Sequence[Operands]) -> Contender:
    """It has no grouped queries, so it gets a copy of the keys and values for each head, made before the clock runs."""
    group = case.heads // case.kv_heads
    if group > 1:
        copies = [(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)) for q, k, v in copies]
    return _by_back_end("EFFICIENT_ATTENTION", case._replace(kv_heads=case.heads), copies)


def by_flex(case: Case, copies: Sequence[Operands]) -> Contender:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch, blocks = testing.torch_on_gpu(), None
    if case.causal:
        device = copies[0][0].device
        blocks = create_block_mask(lambda b, h, i, j: sees(case, i, j), None, None, case.queries, case.keys, device)
    torch.compiler.reset()  # or, past a few shapes, it would stop compiling
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda copy: compiled(*copies[copy], block_mask=blocks, enable_gqa=True)


def _by_back_end(name: str, case: Case, copies: Sequence[Operands]) -> Contender:
    torch, q = testing.torch_on_gpu(), copies[0][0]
    options: dict[str, Any] = {"is_causal": case.causal}
    if case.window or case.document:  # additive, since PyTorch would convert a boolean mask in every call
        hidden = ~_mask(case, q.device)
        options = {"attn_mask": q.new_zeros(hidden.shape).masked_fill(hidden, -math.inf)}
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, enable_gqa=case.heads != case.kv_heads, **options
    )

    def call(copy: int) -> Any:
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, name)):
            return attend(*copies[copy])

    return call


PEERS: dict[str, Callable[[Case, Sequence[Operands]], Contender]] = {
    "Flash": by_flash,
    "cuDNN": functools.partial(_by_back_end, "CUDNN_ATTENTION"),
    "Efficient": by_efficient,
    "Flex": by_flex,
}
_REFUSALS = "No available kernel", "No viable backend", "No execution plans", "No valid triton configs"


def refuses(contender: Contender) -> bool:
    """Whether PyTorch says that this back end does not take the case. Any other fault is left for the check."""
    with warnings.catch_warnings(action="ignore"):
        try:
            contender(0)
        except Exception as error:
            return any(words in str(error) for words in _REFUSALS)
    return False


def sees(case: Case, query: Any, key: Any) -> Any:
    distance = (query + (case.keys - case.queries) - key) * (not case.sees_all)
    if case.document:
        return (distance >= 0) & (query // case.document == key // case.document)
    return (distance >= 0) & (distance < case.window) if case.window else distance >= 0


def exact_rows(case: Case, operands: Operands, rows: Any) -> Any:
    """The result for some of the queries, in FP64."""
    q, k, v = operands
    grouped = q[:, :, rows].double().reshape(case.batch, case.kv_heads, -1, case.dim)
    scores = (grouped @ k.double().mT).reshape(case.batch, case.heads, len(rows), case.keys) * case.dim**-0.5
    keys = testing.torch_on_gpu().arange(case.keys, device=q.device)
    weights = scores.masked_fill(~sees(case, rows[:, None], keys), -math.inf).softmax(-1)
    result = weights.reshape(case.batch, case.kv_heads, -1, case.keys) @ v.double()
    return result.reshape(case.batch, case.heads, len(rows), case.dim)


def exact_gradients(case: Case, operands: Operands, grad: Any) -> tuple[Any, ...]:
    """Those of the first sequence's first head, in FP64. No training case has grouped queries."""
    torch, one_head = testing.torch_on_gpu(), case._replace(batch=1, heads=1, kv_heads=1)
    with torch.enable_grad():
        leaves = [x[:1, :1].double().requires_grad_() for x in operands]
        out = exact_rows(one_head, leaves, torch.arange(case.queries, device=grad.device))
        return torch.autograd.grad(out, leaves, grad[:1, :1].double())

import functools
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import anyattn
from anyattn import _stats
from anyattn._keeping import inputs
from anyattn._keeping.budget import store_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KINDS = pytest.mark.parametrize("reentrant", [False, True])
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


@pytest.fixture(autouse=True)
def _forget():
    store_of.cache_clear()
    inputs._steps_of_kind.clear()
    inputs._in_doubt.clear()
    _stats.notes.clear()


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.empty(0, device=request.param).device


class Block(nn.Module):
    """Self-attention, then cross-attention to a few masked keys."""

    def __init__(self, dropout=0.0, **options):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(64, 64) for _ in range(5))
        self.dropout, self.scale, self.options = dropout, 1.0, {"deterministic": True} | options

    def forward(self, x):
        def heads(tensor):
            return tensor.unflatten(-1, (1, 64)).transpose(1, 2)

        query, key, value = (heads(layer(x * self.scale)) for layer in self.projections[:3])
        x = x + anyattn.attention(query, key, value, dropout_p=self.dropout, **self.options)[:, 0]
        text, mask = heads(x[:, :5]), torch.arange(5, device=x.device) < 4
        output, lse = anyattn.attention(
            heads(self.projections[3](x)), text, text, mask, return_lse=True, **self.options
        )
        return self.projections[4](x + output[:, 0] + lse[:, 0, :, None].to(x.dtype)).tanh()


def make(device, layers=2, dtype=torch.bfloat16, **options):
    blocks = nn.ModuleList(Block(**options) for _ in range(layers)).to(device, dtype)
    return blocks, torch.randn(2, 40, 64, device=device, dtype=dtype, requires_grad=True)


def loss_of(blocks, x, reentrant, **options):
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=reentrant, **options)
    return x.float().square().sum()


def held(device):
    return sum(store_of(device).sizes.values())


def compare(program, blocks, x, budget=None):
    """Gives the attention calls without keeping and with it, whose gradients must have the same bits."""
    results, counts, leaves = [], [], (x, *blocks.parameters())
    for keeps in False, True:
        torch.manual_seed(0)
        anyattn.stats(reset=True)
        for leaf in leaves:
            leaf.grad = None
        with anyattn.keep_attention(budget) if keeps else torch.enable_grad():
            program()
        results.append([leaf.grad for leaf in leaves])
        counts.append(anyattn.stats().total())
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    assert held(x.device) == 0
    return tuple(counts)


@KINDS
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_the_recomputation_runs_no_attention(device, reentrant, dropout):
    blocks, x = make(device, dropout=dropout)

    def steps():
        for _ in range(3):  # a GPU compares no checksums in the third
            loss_of(blocks, x, reentrant).backward()

    assert compare(steps, blocks, x) == (24, 12)
    assert _stats.notes == {("keep_attention", "attention", ""): 12}


@KINDS
@pytest.mark.parametrize(
    ("dtype", "backend"), [(torch.float32, None), (torch.float16, "sliced"), (torch.float64, None)]
)
def test_other_dtypes_and_back_ends(reentrant, dtype, backend):
    blocks, x = make("cpu", dtype=dtype, backend=backend)
    assert compare(lambda: loss_of(blocks, x, reentrant).backward(), blocks, x) == (8, 4)


@KINDS
def test_several_forwards_before_their_backwards(device, reentrant):
    blocks, x = make(device, dropout=0.1)

    def program():
        losses = [loss_of(blocks, x * factor, reentrant) for factor in (1, 2, 3)]
        for index in 1, 0, 2:
            losses[index].backward()

    assert compare(program, blocks, x) == (24, 12)


@KINDS
def test_a_retained_graph_keeps_them(device, reentrant):
    blocks, x = make(device)

    def program():
        loss = loss_of(blocks, x, reentrant)
        for is_last in False, False, True:
            loss.backward(retain_graph=not is_last)
            assert not (is_last and held(device))

    assert compare(program, blocks, x) == (16, 4)


@pytest.mark.parametrize("outer", [False, True])
@KINDS
def test_nested_checkpoints(device, outer, reentrant):
    blocks, x = make(device, layers=3, dropout=0.1)

    def region(x):
        return loss_of(blocks[1:], blocks[0](x), reentrant)

    assert compare(lambda: checkpoint(region, x, use_reentrant=outer).backward(), blocks, x)[1] == 6


@KINDS
def test_compiled_blocks(device, reentrant):
    blocks, x = make(device, dtype=torch.float32)
    torch.compiler.reset()
    for block in blocks:
        block.compile(fullgraph=True, backend="inductor" if device.type == "cuda" and not reentrant else "aot_eager")
    assert compare(lambda: loss_of(blocks, x, reentrant).backward(), blocks, x) == (8, 4)


@KINDS
def test_torch_s_function_under_enable_and_a_backward_after_the_block(reentrant):
    x = torch.randn(1, 2, 9, 8, requires_grad=True)

    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x * 2, x * 3).sin()

    with anyattn.enable(), anyattn.keep_attention():
        output = checkpoint(attend, x, use_reentrant=reentrant)
    output.sum().backward()
    assert anyattn.stats().total() == 1
    wanted = torch.autograd.grad(attend(x.double()).sum(), x)[0]
    torch.testing.assert_close(x.grad, wanted, rtol=1e-4, atol=1e-5)


def test_an_output_that_is_written_to():
    blocks, x = make("cpu")

    def attend(x):
        output = anyattn.attention(*[x[:, None]] * 3)
        return (output.clone() if torch.is_grad_enabled() else output).mul_(2).sin()

    assert compare(lambda: checkpoint(attend, x, use_reentrant=True).sum().backward(), blocks, x) == (2, 1)


@KINDS
def test_a_dropped_forward_frees_what_it_kept(device, reentrant):
    blocks, x = make(device)
    gc.disable()
    try:
        with anyattn.keep_attention():
            with torch.no_grad():
                loss_of(blocks, x, reentrant)
            assert store_of(device).steps == 0
            loss = loss_of(blocks, x, reentrant)
            assert held(device) == 4 * 80 * (3 * 64 + 8)
            del loss
            assert held(device) == 0
            with pytest.raises(ZeroDivisionError):
                checkpoint(lambda x: (blocks[0](x), 1 / 0), x, use_reentrant=reentrant)
    finally:
        gc.enable()
    gc.collect()
    assert held(device) == 0
    assert anyattn._attention.passes.thread.keeper is None


@KINDS
@pytest.mark.parametrize(("calls_kept", "calls"), [(0, 8), (1, 7), (2, 6), (3, 5)])
def test_a_budget_keeps_the_calls_with_most_keys(reentrant, calls_kept, calls):
    blocks, x = make("cpu")
    size = 80 * (3 * 64 + 8)

    def program():
        loss = loss_of(blocks, x, reentrant)
        kept = [kept for kept in store_of(x.device).kept.values() if kept.results]
        assert sum(tensor.nbytes for it in kept for tensor in it.results) == held(x.device) <= calls_kept * size
        assert sum(it.worth == 40 for it in kept) == min(len(kept), 2)
        loss.backward()

    assert compare(program, blocks, x, budget=calls_kept * size + 100) == (8, calls)


@KINDS
@pytest.mark.parametrize("cause", ["scale", "random state"])
def test_a_recomputation_that_differs_is_run(device, reentrant, cause):
    blocks, x = make(device, dropout=0.1)

    def steps():
        for _ in range(3):
            blocks[0].scale = blocks[1].scale = 1.0
            loss = loss_of(blocks, x, reentrant, preserve_rng_state=cause == "scale")
            blocks[0].scale = blocks[1].scale = 1.5 if cause == "scale" else 1.0
            loss.backward()

    assert compare(steps, blocks, x) == (24, 24)


@pytest.mark.parametrize("change", ["double", "negate", "swap tokens", "swap channels", "mask"])
def test_no_simple_change_escapes_the_checksums(device, change):
    query, key, value = torch.randn(3, 1, 8, 4, 64, device=device, dtype=torch.bfloat16)
    key, value = key.repeat(1, 1, 128, 1), value.repeat(1, 1, 128, 1).requires_grad_()
    given = [query, torch.ones(4, 512, dtype=torch.bool, device=device)]
    changed = {"double": query * 2, "negate": -query, "swap tokens": query.flip(2), "swap channels": query.flip(3)}
    with anyattn.keep_attention():
        output = checkpoint(lambda x: anyattn.attention(given[0], key, x, given[1]), value, use_reentrant=True)
    given[:] = (
        changed.get(change, query),
        given[1] & (torch.arange(512, device=device) < (256 if change == "mask" else 512)),
    )
    output.sum().backward()
    assert anyattn.stats().total() == 2


def test_beside_selective_checkpointing():
    blocks, x = make("cpu")

    def policy(_, operator, *arguments, **options):
        is_saved = operator is torch.ops.anyattn.forward.default and arguments[3] is None
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    without, with_it = compare(lambda: loss_of(blocks, x, False, context_fn=contexts).backward(), blocks, x)
    assert with_it <= without == 6


@pytest.mark.parametrize(
    ("budget", "error"), [("1GB", TypeError), (True, TypeError), (-1, ValueError), (float("nan"), ValueError)]
)
def test_a_bad_budget_is_named(budget, error):
    with pytest.raises(error, match="budget"):
        anyattn.keep_attention(budget)


def test_it_says_when_nothing_arrived(capsys):
    anyattn._keeping.api._say_unused.cache_clear()
    blocks, x = make("cpu")
    with anyattn.keep_attention(), torch.no_grad():
        loss_of(blocks, x, False), loss_of(blocks, x, True)
    assert not capsys.readouterr().err  # sampling has nothing to keep
    with anyattn.keep_attention():
        checkpoint(torch.sin, x, use_reentrant=False)
    assert "kept nothing" in capsys.readouterr().err


@pytest.mark.gpu
def test_running_out_of_memory_drops_everything():
    blocks, x = make("cuda")
    with anyattn.keep_attention():
        loss = loss_of(blocks, x, False)
        assert held(x.device) > 0
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 42, device="cuda")
        assert held(x.device) == 0
        (loss + loss_of(blocks, x, False)).backward()
    assert anyattn.stats().total() == 16


@pytest.mark.gpu
@pytest.mark.parametrize("spare_gib", [0.2, 1.5, 12])
def test_by_default_it_leaves_room_for_the_step(spare_gib):
    """The limit is just above what the steps need, and their head takes far more than any block."""
    weight = torch.randn(128, 128, device="cuda", dtype=torch.bfloat16).div(12).requires_grad_()

    def block(x):
        return x + anyattn.attention(x @ weight, x, x)

    def step(batch):
        x = torch.randn(batch, 16, 2048, 128, device="cuda", dtype=torch.bfloat16)
        for _ in range(12):
            x = checkpoint(block, x, use_reentrant=False)
        torch.empty(batch << 28, dtype=torch.uint8, device="cuda")
        x.float().mean().backward()

    torch.cuda.empty_cache()
    step(4)
    needed = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction((needed + spare_gib * 2**30) / torch.cuda.mem_get_info()[1])
    try:
        with anyattn.keep_attention():
            for batch in 1, 1, 4, 4, 1, 4:
                anyattn.stats(reset=True)
                step(batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert anyattn.stats().total() == 12 if spare_gib == 12 else anyattn.stats().total() > 12

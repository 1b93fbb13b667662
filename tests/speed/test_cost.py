"""The cycle count, on small modules whose answers can be worked out by hand."""

import json

import pytest

from vit_jax.planning import cost, hlo
from vit_jax.planning.kernel_schedules import Schedule
from vit_jax.planning.slices import find_slice

V5E = find_slice("v5e-4")
BYTES_A_CYCLE = 820 / 1.5
ROWS = "bf16[64,197,768]{2,1,0:T(8,128)(2,1)S(1)}"
ROWS_BYTES = 64 * 200 * 768 * 2


def estimated(cycles):
    return 'backend_config={"window_config":{"estimated_cycles":"' + str(cycles) + '"}}'


def module(*lines, before=""):
    body = "\n".join(f"  {line}" for line in lines)
    return (
        f"HloModule m\n{before}\nENTRY %main (x: f32[]) -> f32[] {{\n  %x = {ROWS} parameter(0)\n{body}\n}}"
    )


def loop(name, stop, *lines, stop_is_constant=True):
    limit = f"constant({stop})" if stop_is_constant else "get-tuple-element(%s), index=1"
    inner = "\n".join(f"  {line}" for line in lines)
    computations = f"""
%{name}_test (s: (s32[])) -> pred[] {{
  %s = (s32[], s32[]) parameter(0)
  %stop = s32[]{{:T(128)}} {limit}
  %i = s32[] get-tuple-element(%s), index=0
  ROOT %lt = pred[] compare(%i, %stop), direction=LT
}}
%{name}_body (s: (s32[])) -> (s32[]) {{
  %s = (s32[], s32[]) parameter(0)
  %i = s32[] get-tuple-element(%s), index=0
  %one = s32[] constant(1)
  %next = s32[] add(%i, %one), {estimated(0)}
{inner}
  ROOT %t = (s32[], s32[]) tuple(%next, %one)
}}"""
    call = [
        "%zero = s32[] constant(0)",
        f"%from = s32[] copy(%zero), {estimated(0)}",
        "%start = (s32[], s32[]) tuple(%from, %zero)",
        f"%w = (s32[], /*index=1*/s32[]) while(%start), condition=%{name}_test, body=%{name}_body",
    ]
    return computations, call


def test_nested_loops_multiply():
    inner, call_inner = loop("inner", 11, f"%f = f32[] fusion(%i), {estimated(100)}")
    outer, call_outer = loop("outer", 4, *call_inner, f"%g = f32[] fusion(%i), {estimated(7)}")
    counted = cost.count(
        module(*call_outer, f"%h = f32[] fusion(%x), {estimated(1)}", before=inner + outer), V5E
    )
    assert (counted.compute_cycles, counted.caveats) == (4 * (11 * 100 + 7) + 1, [])


def test_a_loop_of_unknown_length_is_owned_up_to():
    computations, call = loop("l", 0, f"%f = f32[] fusion(%i), {estimated(100)}", stop_is_constant=False)
    counted = cost.count(module(*call, before=computations), V5E)
    assert counted.compute_cycles == 100 and "counted once" in counted.caveats[0]


def test_a_conditional_costs_its_dearer_branch():
    branches = "".join(
        f"\n%b{n} () -> f32[] {{\n  ROOT %f = f32[] fusion(), {estimated(n)}\n}}" for n in (5, 90)
    )
    text = module("%c = f32[] conditional(%x), branch_computations={%b5, %b90}", before=branches)
    assert cost.count(text, V5E).compute_cycles == 90


def test_a_copy_with_no_estimate_is_charged_its_padded_bytes():
    text = module("%r = bf16[12608,768]{1,0:T(8,128)(2,1)} reshape(%x)", f"%free = {ROWS} bitcast(%x)")
    assert cost.count(text, V5E).cycles("copy") == pytest.approx(
        (ROWS_BYTES + 12608 * 768 * 2) / BYTES_A_CYCLE
    )


@pytest.mark.parametrize(("bundles", "wanted"), [(5000, 64 * 5000), (10, 3 * ROWS_BYTES / BYTES_A_CYCLE)])
def test_a_kernel_costs_its_schedule_or_its_traffic_whatever_it_claims(bundles, wanted, monkeypatch):
    claim = json.dumps({"custom_call_config": {"body": ""}, "estimated_cycles": "1"}, separators=(",", ":"))
    text = module(
        f'%k.1 = {ROWS} custom-call(%x, %x), custom_call_target="tpu_custom_call", backend_config={claim}'
    )
    monkeypatch.setattr(cost.kernel_schedules, "schedule", lambda *_: Schedule(bundles, 64, False))
    counted = cost.count(text, V5E)
    assert counted.costliest(1) == [("k (Pallas)", pytest.approx(wanted))]


@pytest.mark.parametrize(
    ("operation", "groups", "share"),
    [
        ("all-reduce", "{{0,1,2,3}}", 2 * 3 / 4),
        ("all-reduce", "{}", 2 * 3 / 4),
        ("all-reduce", "mesh['a'=2,'b'=2,'c'=1] {'a','c'}", 2 * 1 / 2),
        ("all-gather", "[1,4]<=[4]", 3),
        ("all-gather", "mesh['a'=4] {'a':(2)2}", 1),
        ("reduce-scatter", "{{0,1},{2,3}}", 1 / 2),
    ],
)
def test_collectives_have_a_line_of_their_own(operation, groups, share):
    counted = cost.count(module(f"%c = {ROWS} {operation}(%x), replica_groups={groups}"), V5E)
    assert counted.traffic() == {operation: pytest.approx(share * 64 * 197 * 768 * 2)}
    assert counted.compute_cycles == 0 and counted.cycles("collective") > 0


def test_a_fused_collective_counts_once_and_is_no_copy():
    def fusion(name, chain):
        inner = f'ROOT %c = {ROWS} all-reduce(%p), frontend_attributes={{chain_id="{chain}"}}'
        return f"\n%{name} (p: f32[]) -> f32[] {{\n  %p = {ROWS} parameter(0)\n  {inner}\n}}"

    chains = {"begins": 1, "ends": 1, "all-reduce-scatter.2": 2}
    calls = [f"%f.{n} = {ROWS} fusion(%x), calls=%{name}" for n, name in enumerate(chains)]
    calls.append(f"%moved = {ROWS} collective-permute-start(%x)")
    counted = cost.count(module(*calls, before="".join(map(fusion, chains, chains.values()))), V5E)
    shares = {"all-reduce": 2 * 3 / 4, "reduce-scatter": 3 / 4, "collective-permute": 1}
    assert counted.traffic() == {kind: share * 64 * 197 * 768 * 2 for kind, share in shares.items()}
    assert counted.compute_cycles == 0


def test_blocks_add_up_under_one_name():
    def line(n, path):
        return f'%f.{n} = f32[] fusion(%x), metadata={{op_name="jit(step)/{path}"}}, {estimated(10)}'

    forward = "jvp(Classifier)/Classifier.features/backbone/block_{}/mlp/hidden/dot_general"
    backward = "transpose(jvp(Classifier))/backbone/block_0/mlp/hidden/dot_general"
    text = module(line(0, forward.format(0)), line(1, forward.format(1)), line(2, backward))
    assert cost.count(text, V5E).costliest(5) == [
        ("mlp/hidden/dot_general", 20),
        ("mlp/hidden/dot_general, backward", 10),
    ]


def test_other_text_is_not_taken_for_an_empty_module():
    with pytest.raises(ValueError, match="no ENTRY"):
        hlo.parse("module @jit_step {}")

"""Functions that once did something else when fused, in the form that the fuzzer prints."""

import pytest

from tests.fuzz.bodies import failure
from tests.fuzz.comparison import Case

X, VARIABLE = "new(1, (3, 3), 'float32')", "new(1, (3, 3), 'float32').requires_grad_()"
INTEGERS = "new(2, (3, 3), 'int32')"

# Each has a library, the block of memory that the argument `a` is, and a body.
FAULTS = {
    "asarray_gives_the_array_itself": (
        "numpy",
        X,
        "v = a * 2; return v, np.asarray(v), np.asarray(a)",
    ),
    "asarray_of_a_scalar_is_writable": ("numpy", X, "v = np.asarray(a.sum()); v += 1; return v"),
    "a_view_of_a_scalar_is_a_copy": (
        "numpy",
        X,
        "s = a.sum(); v = s[...]; v[...] = 2; return s, v",
    ),
    "an_array_stored_to_one_integer": ("numpy", INTEGERS, "np.arange(3)[0] = a"),
    "greater_in_place_writes_its_left_side": ("torch", X, "v = a * a; a.ge_(v); return v"),
    "a_comparison_of_variables_is_stored": (
        "torch",
        VARIABLE,
        "return torch.gt(a, 1, out=torch.zeros_like(a))",
    ),
    "a_comparison_overwrites_a_gradient": (
        "torch",
        VARIABLE,
        "v = a * 2; return torch.le(v, 1, out=v)",
    ),
    "a_zeroth_power_has_a_gradient": ("torch", VARIABLE, "return a**0"),
    "an_ellipsis_gives_no_scalar": ("numpy", X, "v = a[0] * 2; return v[0], v[..., 0]"),
    "linear_with_a_vector": ("torch", X, "return torch.nn.functional.linear(a[0], a[0], a[0, 0])"),
    "a_product_over_its_operand": ("torch", X, "torch.matmul(a, a, out=a)"),
    "an_overwritten_value_has_a_zero_gradient": (
        "torch",
        VARIABLE,
        "return ef.tanh(a.detach(), out=a * 2)",
    ),
    "a_variable_copied_to_integers": (
        "torch",
        VARIABLE,
        "return (a > 1).long().copy_(a[0, 0]) * 2",
    ),
    "a_write_through_numpy_spares_gradients": (
        "torch",
        VARIABLE,
        "v = (a * 2).relu() * 1; w = v.exp(); v.detach().numpy().fill(2); return w",
    ),
    "a_huge_integer": ("torch", X, "a + 2; return a + 2**70"),
    "a_huge_integer_compared": ("torch", INTEGERS, "return a < 2**70"),
    "an_index_that_the_standard_refuses": ("standard", X, "a[()] = a * 2"),
    "a_transposed_result_is_no_view": ("torch", VARIABLE, "return (a.T * 2).detach_(), a.T * 3"),
    "a_real_tensor_on_the_left": ("torch", X, "return torch.ones(3, 3).T >= a"),
    "two_backward_passes_through_a_sum": ("torch", VARIABLE, "v = a + a; return v, -v"),
    "a_whole_assignment_leaves_a_zero_gradient": (
        "torch",
        VARIABLE,
        "v = a * 2; v[:] = 1; return v",
    ),
    "a_comparison_in_place_joins_the_graph": ("torch", VARIABLE, "return (a.detach() * 2).ge_(a)"),
    "a_temporary_with_no_axes": ("numpy", X, "return full((), 1, 'float32')"),
    "a_temporary_under_errstate": (
        "numpy",
        X,
        "with np.errstate(all='raise'): return full((3,), 1, 'float32')",
    ),
    "a_temporary_of_the_standard": ("standard", X, "return full((3,), 1, 'float32')"),
    "a_comparison_frees_no_graph": (
        "torch",
        VARIABLE,
        "v = a.erf(); return v, torch.where(v > 0.5, a, 0.0)",
    ),
    "the_standard_rebinds_a_product": ("standard", X, "a @= a.mT; return a"),
    "a_view_held_across_a_cut": (
        "torch",
        VARIABLE,
        "v = a.sigmoid(); w = (v * 2).detach(); t = sum(a[i % 3] / 8 for i in range(80)); w = w + w; return v, w, t",
    ),
    "a_comparison_shares_no_node": (
        "torch",
        VARIABLE,
        "v = a.abs(); w = torch.where(v > 0.77, 1.0, a); v = v + a; return v, w",
    ),
    "a_resized_out": (
        "torch",
        X,
        "v = a[0]; w = a[1] * 2; v + w; torch.matmul(w, w, out=v); return v * 2",
    ),
    "a_huge_integer_assigned": ("torch", X, "v = a.double() * 2; v[...] = 2**70; return v"),
    "a_number_assigned_before_a_cut": (
        "torch",
        X,
        "v = a * 2; v[0] = 1; return sum(v * (i / 8) for i in range(80))",
    ),
    "a_shape_changed_in_place": ("torch", X, "v = a + a; v.unsqueeze_(0); return v, (a + a).shape"),
    "iterating_with_no_length": ("standard", X, "return list(a[0, :] * 2)"),
    "weak_types_stay_weak": ("jax", INTEGERS, "return a + 1.5, a < 1.5"),
    "a_scalar_is_not_iterable": ("numpy", X, "return sum((a * 2).sum())"),
    "a_scalar_is_not_writable": ("numpy", X, "v = np.vdot(a, a); ef.cos(v, out=v)"),
    "a_triangle_is_differentiated_twice": ("torch", VARIABLE, "v = a.tril(); return v, v.T"),
    "an_overwritten_tensor_has_no_gradient": (
        "tensor",
        f"ef.variable({X})",
        "v = a * 3; v[:] = 2; return v",
    ),
    "half_precision_on_the_way": ("numpy", X, "v = a * 2; return ef.sin(a > 0, out=v)"),
    "a_copy_cuts_a_gradient": (
        "tensor",
        f"ef.variable({X})",
        "v = a * 3; v.copy_(ef.constant(a)); return v",
    ),
    "torch_checks_no_index_of_nothing": ("torch", INTEGERS, "return (a[:, :0] * 2)[a + 9]"),
    "one_true_is_like_another": ("numpy", X, "v = a.sum(); return (v <= v) * (v > v)"),
    "a_complex_number_stored_to_one_float": (
        "numpy",
        "new(1, (), 'complex128')",
        "v = np.zeros(()); v[()] = a; return v",
    ),
    "booleans_in_the_graph": (
        "torch",
        VARIABLE,
        "v = a.isnan(); w = v.sqrt(); v[::2, 2] = a[0, 0]; v[:, :] = w * 2",
    ),
    "a_bad_index_of_an_unused_addition": ("numpy", X, "np.add.at(a * 2, np.array([3]), 1)"),
    "a_bad_index_is_caught": (
        "numpy",
        X,
        "v = a * 2\ntry: np.add.at(v, np.array([3]), 1)\nexcept IndexError: return v",
    ),
    "torch_assigns_no_list": ("torch", X, "v = a * 2; v[0] = [1, 2, 1]"),
    "a_pass_stays_out_of_a_freed_graph": (
        "torch",
        VARIABLE,
        "u = a.sort()[0]; v = (a * a).exp(); w = u * v; v = v * v; return u, v, w",
    ),
    "torch_searches_no_booleans": ("torch", X, "return (a > 0).argmin(1)"),
    "a_result_with_one_more_reader": (
        "numpy",
        "new(1, (70, 3), 'float32')",
        "v = a * 2; return v, v.prod()",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fused_and_plain_agree(name):
    library, memory, body = FAULTS[name]
    case = Case(library, (f"m = {memory}", "a = m"), ("a",), (body,), epsilon=2.0**-23)
    if report := failure(case, compiles=True):
        pytest.fail(report, pytrace=False)

"""Code for the fuzzer that the table of operations does not give, by the libraries that it is for."""

# In these, x is any array, y broadcasts to it, and M is the library's module.
VIEWS = {
    "": "{x}[{key}]; {x}[{key}]; {x}[{key}]; {x}[{key}]; {x}.T; {x}.mT; {M}.reshape({x}, {shape}); {x}",
    "numpy torch jax tensor": "{x}.reshape({shape}); {x}.reshape(-1)",
    "numpy torch jax": "{x}.ravel(); {x}.squeeze(); {x}.real; {x}.diagonal(); {x}.flatten(); {x}.conj()",
    "numpy torch standard": "{M}.broadcast_to({x}, (2, *{x}.shape)); {M}.moveaxis({x}, 0, -1)",
    "numpy": "np.asarray({x}); {x}.view(); {x}.astype({x}.dtype, copy=False); np.einsum('...->...', {x})",
    "torch": "{x}.view({shape}); {x}.contiguous(); {x}.unsqueeze(0); {x}.to({x}.dtype); ({x} * 1).data; {x}.t()",
    "torch tensor": "{x}.detach(); {x}.detach(); {x}.detach()[{key}]; ({x} * 2).detach()",
}
UNKNOWN = {
    "": "{x}[{x} > 0.77]; {x}[{indices}]; {x}[[0, -1]]; list({x})[-1]; sum({x}); {x} // 0.37; {x} % 2; "
    "copy.copy({x}); {x}[{indices}[0]:]",
    "numpy jax tensor": "{x} * np.arange({x}.shape[-1], dtype='float32'); np.ones({x}.shape, 'float32') - {x}; "
    "copy.deepcopy({x}); pickle.loads(pickle.dumps({x}))",
    "numpy torch jax standard": "{M}.flip({x}, **{{'dims' if '{M}' == 'torch' else 'axis': (0,)}}); "
    "{M}.zeros_like({x}); {M}.roll({x}, 1); {M}.atan({x}); {M}.clip({x}, 0.4, 1.1); {M}.std({x}); "
    "{M}.ones({x}.shape, dtype={x}.dtype); {M}.linalg.cholesky({x}); {M}.tril({x})",
    "numpy torch jax": "{x}.cumsum(0); {x}.min(); {M}.outer({x}, {y}); {x}.prod(0); {x}.tolist()",
    "numpy": "np.add.reduce({x}); np.array({x}); np.sort({x}); np.split({x}, [1]); np.fft.fft({x}).real",
    "torch": "{x}.add({y}, alpha=2); {x}.unbind(); {x}.sort().values; {x}.float(); {x}.relu(); "
    "({x}.detach() * 2).requires_grad_(); "
    "torch.autograd.grad(({x} * {y}).sum(), {y}, retain_graph=True)[0].contiguous()",
    "jax": "{x}.at[{key}].set(0.5); {x}.at[{key}].add(1); jax.nn.relu({x}); jax.jit(jnp.sin)({x}); "
    "jax.lax.stop_gradient({x}); jax.vmap(jnp.cos)({x}); jax.nn.sigmoid({x})",
    "tensor": "np.sort({x}); {x}.tolist(); {x}.reshape({shape}, copy=True); ef.asarray({x})",
}
QUESTIONS = {
    "": "tuple({x}.shape); {x}.ndim; str({x}.dtype); len({x}); float({x}[{element}]); {x} is {y}; "
    "bool({x}[{element}] > 0.77); hasattr({x}, 'detach'); isinstance({x}, np.ndarray)",
    "numpy": "np.shares_memory({x}, {y}); {x}.flags.c_contiguous; np.isscalar({x}); {x}.item(); "
    "{x}.flags.writeable",
    "torch": "{x}.is_contiguous(); {x}.is_leaf; {x}.grad_fn is None; {x}.item()",
    "torch tensor": "{x}.requires_grad",
}
WRITES = {
    "": "{x}[{x} > 0.77] = {number}; {x}[{indices}] = {number}; {x}[...] = {y}; {x}[1:] = {x}[:-1]; "
    "{x}[1:] += {x}[:-1]; {x}[...] = {x}.T * 2; {x}[0], {x}[-1] = {x}[-1], {x}[0]",
    "numpy torch": "{x}[{indices}] += 1; {x}[{x} > 0.77] *= 2; {M}.cumsum({x} * 1, 0, out={x})",
    "numpy": "{x}.fill({number}); {x}.sort(); np.copyto({x}, {y}); np.add.at({x}, {indices}, 1); "
    "{x}.flat[0] = 2; np.asarray({x})[...] = {y}; np.add({x}, 1, out={x}, where={x} > 0.77); "
    "{x}.flags.writeable = False; {x}.real = {y}; {x}.resize({x}.size, refcheck=False)",
    "torch": "{x}.zero_(); {x}.clamp_(0.4, 1.1); {x}.add_({y}, alpha=2); {x}.data.mul_(2), written({x}); "
    "{x}.detach().numpy().fill(2), written({x}); {x}.masked_fill_({x} > 0.77, 1); {x}.unsqueeze_(0); {x}.t_(); "
    "{x}.requires_grad_(); {x}.register_hook(lambda g: g if g is None else g * 2); {x}.detach_()",
    "torch tensor": "{x}.copy_({y}); {x}.fill_({number}); {x}.detach()[...] = {y}",
}
LOOPS = [
    "for row in {x}[:4]:\n    row *= 0.5",
    "{new} = {x}\nfor i in range({passes}):\n    {new} = {M}.tanh({new} * 0.5 + {y})",
    "{new} = {x} * 1\nfor i in range({passes}):\n    {new}[i % {x}.shape[0], ...] = {x}[-1, ...] * (i % 3)",
    "{new} = {x}[0, ...] * 0\nfor i in range({passes}):\n    {new} += {x}[i % {x}.shape[0], ...] / 8",
    "{new} = {M}.stack([{x} * (i / 64) + {y} for i in range({passes} % 23)])",
    "for i in range({passes}):\n    {x}[...] = {x} * 0.5 + 0.25",
    "for i in range(1, min({x}.shape[0], 9)):\n    {x}[i, ...] += {x}[i - 1, ...] * 0.5",
    "{new} = {x} * 1\nfor i in range({passes}):\n    {new} *= 0.5\n    {new}[{key}] += 0.25",
]

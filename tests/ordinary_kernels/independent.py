"""Twenty JAX kernels, each with two correct implementations and one with a single bug."""

import os

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
import scipy.sparse
import scipy.special
from jax.experimental import sparse
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbench as jb

IMPLS = ["first", "second", "buggy"]


def to_float64(array):
    return np.asarray(array).astype(np.float64)


def round_to_bfloat16(array):
    return array.astype(jnp.bfloat16).astype(jnp.float32)


def select_implementation(impl, compute_first, compute_second):
    """Return the function for `impl`; "buggy" is `second` with `buggy=True`."""

    def buggy(*args):
        return compute_second(*args, buggy=True)

    return {"first": compute_first, "second": compute_second, "buggy": buggy}[impl]


def create_mesh():
    return Mesh(np.array(jax.devices()[:4]), ("devices",))


# Linear algebra


@jb.register
@jb.args_product(impl=IMPLS)
def split_k_matmul(impl):
    """bfloat16 matmul. Bug (narrower type): the split-K accumulator is bfloat16."""
    rng = np.random.default_rng(1)
    x = rng.standard_normal((64, 1024)).astype(jnp.bfloat16)
    weights = (0.02 * rng.standard_normal((1024, 128))).astype(jnp.bfloat16)

    def compute_first(x, weights):
        return x @ weights

    def compute_second(x, weights, buggy=False):
        def accumulate_block(total, blocks):
            product = jnp.dot(*blocks, preferred_element_type=jnp.float32)
            return (total + product).astype(total.dtype), None

        initial = jnp.zeros((64, 128), jnp.bfloat16 if buggy else jnp.float32)
        blocks = (x.reshape(64, 16, 64).swapaxes(0, 1), weights.reshape(16, 64, 128))
        return jax.lax.scan(accumulate_block, initial, blocks)[0].astype(x.dtype)

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, x, weights, expect=lambda x, w: to_float64(x) @ to_float64(w))


@jb.register
@jb.args_product(impl=IMPLS)
def ridge_regression(impl):
    """Ridge coefficients. Bug (dropped term): the Gram matrix omits `alpha * I`."""
    rng = np.random.default_rng(2)
    x = rng.standard_normal((512, 32), np.float32)
    y = (x @ rng.standard_normal(32) + 0.1 * rng.standard_normal(512)).astype(np.float32)
    alpha = 1.0

    def compute_first(x, y):
        q, r = jnp.linalg.qr(jnp.vstack([x, alpha**0.5 * jnp.eye(32)]))
        return jax.scipy.linalg.solve_triangular(r, q[:512].T @ y)

    def compute_second(x, y, buggy=False):
        gram = x.T @ x if buggy else x.T @ x + alpha * jnp.eye(32)
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(gram), x.T @ y)

    def compute_reference(x, y):
        x, y = to_float64(x), to_float64(y)
        return np.linalg.solve(x.T @ x + alpha * np.eye(32), x.T @ y)

    return jb.Case(
        select_implementation(impl, compute_first, compute_second), x, y, expect=compute_reference
    )


@jb.register
@jb.args_product(impl=IMPLS)
def gaussian_process_posterior_mean(impl):
    """RBF posterior mean. Bug (narrower type): the cross-covariance is bfloat16."""
    rng = np.random.default_rng(3)
    train = rng.uniform(-3, 3, 128).astype(np.float32)
    y = (np.sin(train) + 0.1 * rng.standard_normal(128)).astype(np.float32)
    test = np.linspace(-3, 3, 64, dtype=np.float32)

    def compute_covariance(a, b, xp=jnp):
        return xp.exp(-0.5 * (a[:, None] - b[None, :]) ** 2)

    def compute_first(train, y, test):
        covariance = compute_covariance(train, train) + 0.01 * jnp.eye(128)
        return compute_covariance(test, train) @ jnp.linalg.solve(covariance, y)

    def compute_second(train, y, test, buggy=False):
        factor = jnp.linalg.cholesky(compute_covariance(train, train) + 0.01 * jnp.eye(128))
        cross = compute_covariance(test, train)
        if buggy:
            cross = round_to_bfloat16(cross)
        return cross @ jax.scipy.linalg.cho_solve((factor, True), y)

    def compute_reference(*args):
        train, y, test = map(to_float64, args)
        covariance = compute_covariance(train, train, np) + 0.01 * np.eye(128)
        return compute_covariance(test, train, np) @ np.linalg.solve(covariance, y)

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, train, y, test, expect=compute_reference)


# Gradients


@jb.register
@jb.args_product(impl=IMPLS)
def cross_entropy_gradient(impl):
    """Gradient of the mean loss. Bug (narrower type): the probabilities are bfloat16."""
    rng = np.random.default_rng(4)
    logits = 2 * rng.standard_normal((128, 1000), np.float32)
    labels = rng.integers(0, 1000, 128)

    def compute_loss(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    def compute_second(logits, labels, buggy=False):
        probabilities = jax.nn.softmax(logits)
        if buggy:
            probabilities = round_to_bfloat16(probabilities)
        return (probabilities - jax.nn.one_hot(labels, 1000)) / 128

    def compute_reference(logits, labels):
        gradient = scipy.special.softmax(to_float64(logits), axis=1)
        gradient[np.arange(128), np.asarray(labels)] -= 1
        return gradient / 128

    fn = select_implementation(impl, jax.grad(compute_loss), compute_second)
    return jb.Case(fn, logits, labels, expect=compute_reference)


@jb.register
@jb.args_product(impl=IMPLS)
def layer_norm_backward(impl):
    """bfloat16 layer norm VJP. Bug (dropped term): the mean cotangent is not subtracted."""
    rng = np.random.default_rng(5)
    x = rng.standard_normal((64, 768)).astype(jnp.bfloat16)
    cotangent = (1e-3 * rng.standard_normal((64, 768))).astype(jnp.bfloat16)

    def normalize_rows(x):
        return jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5).astype(x.dtype)

    def compute_first(x, cotangent):
        return jax.vjp(normalize_rows, x)[1](cotangent)[0]

    def compute_gradient(x, cotangent, buggy=False):
        scale = (x.var(-1, keepdims=True) + 1e-5) ** -0.5
        normalized = (x - x.mean(-1, keepdims=True)) * scale
        gradient = cotangent - normalized * (cotangent * normalized).mean(-1, keepdims=True)
        if not buggy:
            gradient = gradient - cotangent.mean(-1, keepdims=True)
        return gradient * scale

    def compute_second(x, cotangent, buggy=False):
        gradient = compute_gradient(x.astype(jnp.float32), cotangent.astype(jnp.float32), buggy)
        return gradient.astype(x.dtype)

    def compute_reference(x, cotangent):
        return compute_gradient(to_float64(x), to_float64(cotangent))

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, x, cotangent, expect=compute_reference)


@jb.register
@jb.args_product(impl=IMPLS)
def logistic_regression_loss(impl):
    """Scalar loss with `grad=True`. Bug (dropped term): the L2 penalty is omitted."""
    rng = np.random.default_rng(6)
    weights = 0.1 * rng.standard_normal(64, np.float32)
    x = rng.standard_normal((1024, 64), np.float32)
    labels = rng.integers(0, 2, 1024)

    def compute_first(weights, x, labels):
        margins = (2 * labels - 1) * (x @ weights)
        return -jax.nn.log_sigmoid(margins).mean() + 1e-4 * jnp.sum(weights**2)

    def compute_second(weights, x, labels, buggy=False):
        logits = x @ weights
        loss = (jax.nn.softplus(logits) - labels * logits).mean()
        return loss if buggy else loss + 1e-4 * (weights @ weights)

    def compute_reference(*args):
        weights, x, labels = map(to_float64, args)
        logits = x @ weights
        return np.mean(np.logaddexp(0, logits) - labels * logits) + 1e-4 * (weights @ weights)

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, weights, x, labels, expect=compute_reference, grad=True)


# Sampling


@jb.register
@jb.args_product(impl=IMPLS)
def inverse_cdf_sampling(impl):
    """Categorical indices. Bug (narrower type): the CDF is stored in bfloat16."""
    rng = np.random.default_rng(7)
    probabilities = rng.dirichlet(np.ones(256)).astype(np.float32)
    uniforms = rng.random(2048, np.float32)

    def compute_first(probabilities, uniforms):
        return jnp.sum(jnp.cumsum(probabilities)[:-1] <= uniforms[:, None], axis=1)

    def compute_second(probabilities, uniforms, buggy=False):
        cdf = jnp.cumsum(probabilities)
        if buggy:
            cdf = round_to_bfloat16(cdf)
        return jnp.searchsorted(cdf[:-1], uniforms, side="right")

    def compute_reference(probabilities, uniforms):
        cdf = np.cumsum(to_float64(probabilities))
        return np.searchsorted(cdf[:-1], to_float64(uniforms), side="right")

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, probabilities, uniforms, expect=compute_reference)


@jb.register
@jb.args_product(impl=IMPLS)
def top_k_distribution(impl):
    """Top-50 sampling probabilities. Bug (off-by-one): the threshold index retains 51."""
    logits = 3 * np.random.default_rng(8).standard_normal((4, 2048), np.float32)
    k, temperature = 50, 0.8

    def compute_first(logits):
        values, indices = jax.lax.top_k(logits, k)
        rows = jnp.arange(len(logits))[:, None]
        return jnp.zeros_like(logits).at[rows, indices].set(jax.nn.softmax(values / temperature))

    def compute_second(logits, buggy=False):
        threshold = jnp.sort(logits, descending=True)[:, k if buggy else k - 1, None]
        return jax.nn.softmax(jnp.where(logits >= threshold, logits / temperature, -jnp.inf))

    def compute_reference(logits):
        logits = to_float64(logits)
        retained = logits >= np.sort(logits)[:, -k, None]
        return scipy.special.softmax(np.where(retained, logits / temperature, -np.inf), axis=1)

    return jb.Case(
        select_implementation(impl, compute_first, compute_second), logits, expect=compute_reference
    )


@jb.register
@jb.args_product(impl=IMPLS)
def diffusion_forward_sampling(impl):
    """DDPM q(x_t | x_0) from a PRNG key. Bug (off-by-one): the schedule index is t - 1."""
    rng = np.random.default_rng(9)
    images = rng.uniform(-1, 1, (16, 32, 32, 3)).astype(np.float32)
    timesteps = rng.integers(1, 1000, 16)
    betas = np.linspace(1e-4, 0.02, 1000, dtype=np.float32)

    def compute_first(key, images, timesteps, betas):
        alpha = jnp.cumprod(1 - betas)[timesteps].reshape(-1, 1, 1, 1)
        noise = jax.random.normal(key, images.shape)
        return jnp.sqrt(alpha) * images + jnp.sqrt(1 - alpha) * noise

    def compute_second(key, images, timesteps, betas, buggy=False):
        indices = timesteps - 1 if buggy else timesteps
        log_alpha = jnp.cumsum(jnp.log1p(-betas))[indices].reshape(-1, 1, 1, 1)
        noise = jax.random.normal(key, images.shape)
        return jnp.exp(log_alpha / 2) * images + jnp.sqrt(-jnp.expm1(log_alpha)) * noise

    def compute_reference(key, images, timesteps, betas):
        alpha = np.cumprod(1 - to_float64(betas))[np.asarray(timesteps)].reshape(-1, 1, 1, 1)
        noise = to_float64(jax.random.normal(key, images.shape, jnp.float32))
        return np.sqrt(alpha) * to_float64(images) + np.sqrt(1 - alpha) * noise

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, jax.random.key(0), images, timesteps, betas, expect=compute_reference)


# Masks


@jb.register
@jb.args_product(impl=IMPLS)
def sliding_window_attention(impl):
    """bfloat16 causal attention. Bug (off-by-one): the window has 129 keys instead of 128."""
    rng = np.random.default_rng(10)
    q, k, v = rng.standard_normal((3, 256, 2, 64)).astype(jnp.bfloat16)
    window = 128

    def compute_first(q, k, v):
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, local_window_size=(window - 1, 0)
        )

    def compute_second(q, k, v, buggy=False):
        distance = jnp.arange(256)[:, None] - jnp.arange(256)
        mask = (distance >= 0) & (distance <= window if buggy else distance < window)
        scores = jnp.einsum("qhd,khd->hqk", q, k) / 8
        weights = jax.nn.softmax(jnp.where(mask, scores.astype(jnp.float32), -jnp.inf))
        return jnp.einsum("hqk,khd->qhd", weights.astype(v.dtype), v)

    def compute_reference(*args):
        q, k, v = map(to_float64, args)
        mask = np.tri(256, dtype=bool) & ~np.tri(256, k=-window, dtype=bool)
        scores = np.where(mask, np.einsum("qhd,khd->hqk", q, k) / 8, -np.inf)
        return np.einsum("hqk,khd->qhd", scipy.special.softmax(scores, axis=-1), v)

    return jb.Case(
        select_implementation(impl, compute_first, compute_second),
        q,
        k,
        v,
        expect=compute_reference,
    )


@jb.register
@jb.args_product(impl=IMPLS)
def masked_mean_pooling(impl):
    """Mean over valid tokens. Bug (off-by-one): the mask includes index `length`."""
    rng = np.random.default_rng(11)
    hidden = rng.standard_normal((16, 128, 64), np.float32)
    lengths = rng.integers(16, 129, 16)

    def compute_first(hidden, lengths):
        return hidden.mean(1, where=(jnp.arange(128) < lengths[:, None])[..., None])

    def compute_second(hidden, lengths, buggy=False):
        indices = jnp.arange(128)
        mask = indices <= lengths[:, None] if buggy else indices < lengths[:, None]
        return jnp.einsum("bt,btd->bd", mask / lengths[:, None], hidden)

    def compute_reference(hidden, lengths):
        pairs = zip(to_float64(hidden), np.asarray(lengths), strict=False)
        return np.stack([row[:length].mean(0) for row, length in pairs])

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, hidden, lengths, expect=compute_reference)


# Sparse arrays


@jb.register
@jb.args_product(impl=IMPLS)
def sparse_dense_matmul(impl):
    """BCOO times dense. Bug (off-by-one): the last stored element is skipped."""
    rng = np.random.default_rng(12)
    matrix = scipy.sparse.random(1024, 1024, 0.01, "coo", np.float32, rng)
    dense = rng.standard_normal((1024, 16), np.float32)

    def compute_first(matrix, dense):
        return matrix @ dense

    def compute_second(matrix, dense, buggy=False):
        count = matrix.nse - 1 if buggy else matrix.nse
        rows, columns = matrix.indices[:count].T
        return jax.ops.segment_sum(matrix.data[:count, None] * dense[columns], rows, 1024)

    return jb.Case(
        select_implementation(impl, compute_first, compute_second),
        sparse.BCOO.from_scipy_sparse(matrix),
        dense,
        expect=lambda: matrix.astype(np.float64) @ to_float64(dense),
    )


@jb.register
@jb.args_product(impl=IMPLS)
def normalized_adjacency(impl):
    """Sparse (D + I)^-1/2 A (D + I)^-1/2. Bug (narrower type): the scale is bfloat16."""
    matrix = scipy.sparse.random(512, 512, 0.01, "csr", np.float32, np.random.default_rng(13))
    matrix = (matrix + matrix.T).tocoo()

    def compute_first(matrix):
        scale = 1 / jnp.sqrt(matrix @ jnp.ones(512) + 1)
        return matrix * scale[:, None] * scale[None, :]

    def compute_second(matrix, buggy=False):
        rows, columns = matrix.indices.T
        scale = jax.lax.rsqrt(jax.ops.segment_sum(matrix.data, rows, 512) + 1)
        if buggy:
            scale = round_to_bfloat16(scale)
        values = matrix.data * (scale[rows] * scale[columns])
        return sparse.BCOO((values, matrix.indices), shape=matrix.shape)

    def compute_reference():
        adjacency = scipy.sparse.csr_array(matrix).astype(np.float64)
        scale = scipy.sparse.diags_array((adjacency.sum(1) + 1) ** -0.5)
        return scale @ adjacency @ scale

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, sparse.BCOO.from_scipy_sparse(matrix), expect=compute_reference)


# Sharding


@jb.register
@jb.args_product(impl=IMPLS)
def row_parallel_matmul(impl):
    """Matmul sharded on the contraction axis. Bug (narrower type): bfloat16 all-reduce."""
    rng = np.random.default_rng(14)
    mesh, specs = create_mesh(), (P(None, "devices"), P("devices", None))
    x = jax.device_put(rng.standard_normal((64, 512), np.float32), NamedSharding(mesh, specs[0]))
    weights = 0.02 * rng.standard_normal((512, 128), np.float32)
    weights = jax.device_put(weights, NamedSharding(mesh, specs[1]))

    def compute_first(x, weights):
        return x @ weights

    def compute_second(x, weights, buggy=False):
        def multiply_shards(x, weights):
            product = (x @ weights).astype(jnp.bfloat16 if buggy else jnp.float32)
            return jax.lax.psum(product, "devices").astype(jnp.float32)

        return jax.shard_map(multiply_shards, mesh=mesh, in_specs=specs, out_specs=P())(x, weights)

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, x, weights, expect=lambda x, w: to_float64(x) @ to_float64(w))


@jb.register
@jb.args_product(impl=IMPLS)
def synchronized_batch_statistics(impl):
    """Global mean and variance. Bug (dropped term): the between-shard variance is omitted."""
    mesh = create_mesh()
    x = np.maximum(np.random.default_rng(15).standard_normal((2048, 64), np.float32), 0)
    x = jax.device_put(x, NamedSharding(mesh, P("devices")))

    def compute_first(x):
        return {"mean": x.mean(0), "variance": x.var(0)}

    def compute_second(x, buggy=False):
        def combine_shards(x):
            mean = jax.lax.pmean(x.mean(0), "devices")
            variance = x.var(0) if buggy else x.var(0) + (x.mean(0) - mean) ** 2
            return {"mean": mean, "variance": jax.lax.pmean(variance, "devices")}

        return jax.shard_map(combine_shards, mesh=mesh, in_specs=P("devices"), out_specs=P())(x)

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, x, expect=lambda x: compute_first(to_float64(x)))


# Eager code


@jb.register
@jb.args_product(impl=IMPLS)
def eager_adamw_step(impl):
    """Updated parameters at step 100. Bug (dropped term): weight decay is omitted."""
    rng = np.random.default_rng(16)
    parameters = 0.02 * rng.standard_normal((128, 128), np.float32)
    gradient = 0.01 * rng.standard_normal((128, 128), np.float32)
    mean = 0.002 * rng.standard_normal((128, 128), np.float32)
    variance = (1e-5 * rng.uniform(0.5, 1.5, (128, 128))).astype(np.float32)
    learning_rate, decay, beta1, beta2, epsilon, step = 1e-3, 0.01, 0.9, 0.999, 1e-8, 100

    def compute_first(parameters, gradient, mean, variance):
        mean = (beta1 * mean + (1 - beta1) * gradient) / (1 - beta1**step)
        variance = (beta2 * variance + (1 - beta2) * gradient**2) / (1 - beta2**step)
        return parameters - learning_rate * (mean / (variance**0.5 + epsilon) + decay * parameters)

    def compute_second(parameters, gradient, mean, variance, buggy=False):
        mean = mean + (1 - beta1) * (gradient - mean)
        variance = variance + (1 - beta2) * (gradient * gradient - variance)
        denominator = jnp.sqrt(variance) / (1 - beta2**step) ** 0.5 + epsilon
        if not buggy:
            parameters = parameters * (1 - learning_rate * decay)
        return parameters - learning_rate / (1 - beta1**step) * mean / denominator

    return jb.Case(
        select_implementation(impl, compute_first, compute_second),
        parameters,
        gradient,
        mean,
        variance,
        expect=lambda *args: compute_first(*map(to_float64, args)),
        jit=False,
    )


@jb.register
@jb.args_product(impl=IMPLS)
def eager_moving_average(impl):
    """20-day mean of prices. Bug (off-by-one): the window starts one index late."""
    returns = 0.01 * np.random.default_rng(17).standard_normal(2520)
    prices = (100 * np.exp(np.cumsum(returns))).astype(np.float32)
    window = 20

    def compute_first(prices):
        return jnp.convolve(prices, jnp.full(window, 1 / window), mode="valid")

    def compute_second(prices, buggy=False):
        totals = jnp.pad(jnp.cumsum(prices), (1, 0))
        start = 1 if buggy else 0
        return (totals[window:] - totals[start : len(totals) - window + start]) / window

    def compute_reference(prices):
        return scipy.signal.convolve(to_float64(prices), np.ones(window) / window, mode="valid")

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, prices, expect=compute_reference, jit=False)


# Quantisation


@jb.register
@jb.args_product(impl=IMPLS)
def int8_quantization(impl):
    """Per-row int8 codes and scales. Bug (narrower type): the scaled values are bfloat16."""
    weights = 0.02 * np.random.default_rng(18).standard_normal((256, 512), np.float32)

    def compute_first(weights):
        scale = jnp.abs(weights).max(1, keepdims=True) / 127
        return jnp.round(weights / scale).astype(jnp.int8), scale

    def compute_second(weights, buggy=False):
        maximum = jnp.maximum(weights.max(1), -weights.min(1))[:, None]
        scaled = weights * (127 / maximum)
        if buggy:
            scaled = round_to_bfloat16(scaled)
        return jnp.round(scaled).astype(jnp.int8), maximum / 127

    def compute_reference(weights):
        weights = to_float64(weights)
        scale = np.abs(weights).max(1, keepdims=True) / 127
        return np.round(weights / scale).astype(np.int8), scale

    return jb.Case(
        select_implementation(impl, compute_first, compute_second),
        weights,
        expect=compute_reference,
    )


@jb.register
@jb.args_product(impl=IMPLS)
def zero_point_matmul(impl):
    """Asymmetric uint8 matmul. Bug (dropped term): the zero-point product is omitted."""
    rng = np.random.default_rng(19)

    def quantize_tensor(values):
        scale = float(np.ptp(values) / 255)
        zero = round(-values.min() / scale)
        return np.clip(np.round(values / scale) + zero, 0, 255).astype(np.uint8), scale, zero

    x, x_scale, x_zero = quantize_tensor(rng.standard_normal((32, 256)))
    weights, weight_scale, weight_zero = quantize_tensor(0.05 * rng.standard_normal((256, 64)))

    def compute_first(x, weights):
        x, weights = x.astype(jnp.float32), weights.astype(jnp.float32)
        return ((x - x_zero) * x_scale) @ ((weights - weight_zero) * weight_scale)

    def compute_second(x, weights, buggy=False):
        x, weights = x.astype(jnp.int32), weights.astype(jnp.int32)
        total = x @ weights - weight_zero * x.sum(1, keepdims=True) - x_zero * weights.sum(0)
        if not buggy:
            total = total + 256 * x_zero * weight_zero
        return total.astype(jnp.float32) * (x_scale * weight_scale)

    def compute_reference(x, weights):
        product = (to_float64(x) - x_zero) @ (to_float64(weights) - weight_zero)
        return product * x_scale * weight_scale

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, x, weights, expect=compute_reference)


@jb.register
@jb.args_product(impl=IMPLS)
def grouped_int4_matmul(impl):
    """bfloat16 x int4 matmul. Bug (off-by-one): each group boundary is one row early."""
    rng = np.random.default_rng(20)
    x = rng.standard_normal((16, 512)).astype(jnp.bfloat16)
    weights = 0.02 * rng.standard_normal((4, 128, 256))
    scales = np.abs(weights).max(1) / 7
    codes = np.round(weights / scales[:, None]).astype(np.int8).reshape(512, 256)

    def compute_first(x, codes, scales):
        products = jnp.einsum(
            "bgk,gkn->bgn",
            x.reshape(16, 4, 128).astype(jnp.float32),
            codes.reshape(4, 128, 256).astype(jnp.float32),
        )
        return (products * scales).sum(1).astype(x.dtype)

    def compute_second(x, codes, scales, buggy=False):
        rows = jnp.arange(512) + 1 if buggy else jnp.arange(512)
        return x @ (codes.astype(x.dtype) * scales[rows // 128])

    def compute_reference(*args):
        x, codes, scales = map(to_float64, args)
        return x @ (codes * np.repeat(scales, 128, axis=0))

    fn = select_implementation(impl, compute_first, compute_second)
    return jb.Case(fn, x, codes, scales.astype(jnp.bfloat16), expect=compute_reference)

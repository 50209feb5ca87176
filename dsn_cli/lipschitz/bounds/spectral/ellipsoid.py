"""An ellipsoid that encloses the layers' output differences for every input difference of norm 1.

It is Σ_ω v(ω)ᴴ·S(ω)⁻¹·v(ω) ≤ 1, where v is the Fourier transform of those differences and S(ω) is
one small matrix per frequency.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dsn_cli.lipschitz.bounds.spectral.stages import Filter
from dsn_cli.lipschitz.norms import MethodNotApplicable

MAX_ENTRIES = 2**24  # per block of S
_SQUARING_COUNT = 4
_RELATIVE_FLOOR = 1e-4  # keeps λ positive and finite if a channel's z or slope range vanishes
# The limit on the eigenvalues of Λ^½·S·Λ^½, and the margin of their check. Together they keep the
# rounding errors far below the margin that is added to the result.
_MAX_EIGENVALUE, _CHOLESKY_MARGIN = 0.999, 1e-9
_TEMPORARY_ID = -1


class Ellipsoid:
    """The matrices S for a set of values, which are identified by their step indices.

    Each `apply_*` method adds the value `target` as a function of the values `sources`, or raises
    `MethodNotApplicable`.

    Args:
        periods: the size of the periodic grid along each spatial axis.
        channels: the number of input channels.
        dtype: a complex dtype.
        get_parameters: returns the given number of multiplier parameters for the next nonlinear
            stage. Any values give a valid bound; they affect only its tightness.

    Attributes:
        blocks: `blocks[i, j]` is the block of S/exp(log_scale) for the values i and j, of shape
            (*frequencies, rows, columns).
        cost: the estimated cost so far, in the unit of `Graph.estimate_cost`.
    """

    def __init__(
        self,
        periods: list[int],
        channels: int,
        dtype: torch.dtype,
        get_parameters: Callable[[int], Tensor],
    ) -> None:
        self._periods = periods
        self._spacing = 1
        self._dtype = dtype
        self._get_parameters = get_parameters
        self._check_block_size(channels, channels)
        self.blocks = {(0, 0): torch.eye(channels, dtype=dtype).expand(*periods, -1, -1)}
        self.log_scale, self.cost = 0.0, 0.0
        self._aliased_ids: set[int] = set()  # IDs of values on a finer grid than the current one

    def retain_values(self, value_ids: set[int]) -> None:
        """Discard all values except `value_ids`."""
        self.blocks = {
            key: block for key, block in self.blocks.items() if value_ids.issuperset(key)
        }
        self._aliased_ids &= value_ids

    def apply_sum(self, target: int, sources: tuple[int, ...]) -> None:
        """Add the sum of `sources`."""
        self._add_linear_value(target, sources, sum)  # type: ignore[arg-type]
        if self._aliased_ids.intersection(sources):
            self._aliased_ids.add(target)
        if len({source in self._aliased_ids for source in sources}) > 1:
            raise MethodNotApplicable

    def apply_slopes(
        self, target: int, sources: tuple[int], center: Tensor, radius: Tensor
    ) -> None:
        """Map z to center·z + radius·u, where |u| ≤ |z| at each position; both are per channel."""
        if target in self._aliased_ids:
            raise MethodNotApplicable
        center, radius = (tensor.to(self._dtype.to_real()) for tensor in (center, radius))
        uncertainty_block = self._add_uncertainty(target, radius) if radius.any() else 0
        self._add_linear_value(target, sources, lambda blocks: center[:, None] * blocks[0])
        self.blocks[target, target] = self.blocks[target, target] + uncertainty_block
        self._normalize_scale()

    def apply_convolution(
        self, target: int, sources: tuple[int], kernel: Filter, spacing: int
    ) -> None:
        """Convolve a source whose positions are `spacing` input positions apart with `kernel`."""
        response = self._compute_response(sources[0], kernel, spacing)
        self._add_linear_value(target, sources, lambda blocks: response @ blocks[0])

    def apply_max_pool(
        self, target: int, sources: tuple[int], kernel: Filter, spacing: int
    ) -> None:
        """Select any one of the n values in each window, whose mean `kernel` computes.

        The selected value is the mean + u, where u² ≤ (n − 1)/n·Σ(value − mean)².
        """
        mean = self._compute_response(sources[0], kernel, spacing)
        window_size = kernel.weight[0, 0].numel()
        self._add_linear_value(
            _TEMPORARY_ID,
            sources,
            lambda blocks: blocks[0] - window_size * mean.mH @ (mean @ blocks[0]),
        )
        self._add_linear_value(target, sources, lambda blocks: mean @ blocks[0])
        radius = torch.full(
            (len(kernel.weight),), math.sqrt(1 - 1 / window_size), dtype=self._dtype.to_real()
        )
        uncertainty_block = self._add_uncertainty(_TEMPORARY_ID, radius) if window_size > 1 else 0
        self.blocks[target, target] = self.blocks[target, target] + uncertainty_block

    def apply_dense(self, target: int, sources: tuple[int], rows: Tensor) -> None:
        """Apply the matrix `rows`, of shape (outputs, channels, *positions).

        This sums over all frequencies and removes the grid, so no skip connection may bypass it.
        """
        block, axes = self.blocks[sources[0], sources[0]], list(range(2, rows.dim()))
        if self._aliased_ids or (axes and len(self.blocks) > 1):
            raise MethodNotApplicable
        if not axes:
            return self._add_linear_value(
                target, sources, lambda blocks: rows.to(self._dtype) @ blocks[0]
            )
        spectrum = torch.fft.ifftn(rows, block.shape[:-2], axes, norm="ortho").to(self._dtype)
        spectrum = spectrum.flatten(2).permute(2, 0, 1)
        output_block = torch.einsum("fic,fjc->ij", spectrum @ block.flatten(0, -3), spectrum.conj())
        self.blocks = {(target, target): output_block.real.to(self._dtype)}
        return None

    def _add_linear_value(
        self, target: int, sources: tuple, linear_map: Callable[[list[Tensor]], Tensor]
    ) -> None:
        """Add the value `target` as a linear map of `sources`. It may replace one of them."""
        rows = {j: linear_map([self.blocks[s, j] for s in sources]) for j in self._list_value_ids()}
        rows[target] = linear_map([rows[source].mH for source in sources])
        for j, block in rows.items():
            self.blocks[j, target], self.blocks[target, j] = block.mH, block

    def _list_value_ids(self) -> list[int]:
        return [i for i, j in self.blocks if i == j]

    def _add_uncertainty(self, value_id: int, radius: Tensor) -> Tensor:
        """Introduce an unknown u with Σλ·|u|² ≤ Σλ·|z|², and return the block of radius·u.

        z is the value `value_id`. S becomes (S⁻¹ − Λ)⁻¹, and a Cholesky factorization proves that
        this is positive definite.
        """
        z_block, channel_count = self.blocks[value_id, value_id], len(radius)
        parameters = self._get_parameters(channel_count + 1)
        diagonals = z_block.diagonal(0, -2, -1).real.reshape(-1, channel_count)
        powers = diagonals.mean(0).detach().clamp_min(0)
        floored_powers = powers + _RELATIVE_FLOOR**2 * powers.max() + 1e-30
        base_multipliers = (radius + _RELATIVE_FLOOR * radius.max()) / floored_powers.sqrt()
        multipliers = base_multipliers * parameters[1:].to(base_multipliers).exp()
        multipliers = multipliers.repeat(z_block.shape[-1] // channel_count)
        scaled = z_block * (multipliers[:, None] * multipliers).sqrt()
        max_eigenvalue = _MAX_EIGENVALUE * parameters[0].to(base_multipliers).sigmoid()
        factor = max_eigenvalue / _bound_max_eigenvalue(scaled)
        identity = torch.eye(len(multipliers), dtype=self._dtype)
        lower, status = torch.linalg.cholesky_ex(
            (1 - _CHOLESKY_MARGIN) * identity - factor * scaled
        )
        if status.any():
            raise MethodNotApplicable
        multipliers = multipliers * factor
        value_ids = [i for i in self._list_value_ids() if i != _TEMPORARY_ID]
        solved_blocks = {
            i: torch.linalg.solve_triangular(
                lower, multipliers.sqrt()[:, None] * self.blocks[value_id, i], upper=False
            )
            for i in value_ids
        }
        self.retain_values(set(value_ids))
        for i, j in ((i, j) for i in value_ids for j in value_ids if i <= j):
            block = self.blocks[i, j] + solved_blocks[i].mH @ solved_blocks[j]
            self.blocks[j, i], self.blocks[i, j] = block.mH, block
        self.cost += z_block.numel() * (40 + len(multipliers)) * (5 + len(value_ids) ** 2) * 20
        return (radius.square() / multipliers[:channel_count]).diag()

    def _normalize_scale(self) -> None:
        """Move the magnitude of S into `log_scale`, to prevent overflow."""
        diagonals = (
            self.blocks[i, i].detach().diagonal(0, -2, -1).real for i in self._list_value_ids()
        )
        max_diagonal = max(float(diagonal.max()) for diagonal in diagonals)
        if not 0 < max_diagonal < math.inf:
            raise MethodNotApplicable
        self.log_scale += math.log(max_diagonal)
        self.blocks = {key: block * (1 / max_diagonal) for key, block in self.blocks.items()}

    def _compute_response(self, source: int, kernel: Filter, spacing: int) -> Tensor:
        """Return the frequency response, of shape (*frequencies, outputs, aliases × inputs).

        A stride sums the frequencies that alias.
        """
        if kernel.stride > 1 and spacing == self._spacing:
            self._coarsen_grid(kernel.stride)
        is_strided, is_aliased = kernel.stride > 1, source in self._aliased_ids
        if spacing * kernel.stride != self._spacing or is_strided != is_aliased:
            raise MethodNotApplicable
        self._check_block_size(len(kernel.weight), max(len(kernel.weight), kernel.weight.shape[1]))
        response = kernel.weight.to(self._dtype) * kernel.stride ** (-len(kernel.offsets) / 2)
        for period, offsets in zip(self._periods, kernel.offsets, strict=True):
            cycles = offsets[:, None] * torch.arange(period // spacing).double() * spacing / period
            response = torch.tensordot(
                response, (2j * math.pi * cycles).exp().to(response), ([2], [0])
            )
        alias_groups = _group_aliases(response.movedim((0, 1), (-2, -1)), kernel.stride)
        return alias_groups.movedim(-3, -2).flatten(-2)

    def _coarsen_grid(self, stride: int) -> None:
        """Subsample the grid by `stride`, and stack the aliasing frequencies in each block."""
        if self._aliased_ids:
            raise MethodNotApplicable
        self._spacing, self._aliased_ids = self._spacing * stride, set(self._list_value_ids())
        for key, block in self.blocks.items():
            alias_groups = _group_aliases(block, stride)
            self._check_block_size(
                *(size * alias_groups.shape[-3] for size in alias_groups.shape[-2:])
            )
            block_diagonal = alias_groups.movedim(-3, -1).diag_embed(dim1=-4, dim2=-2)
            self.blocks[key] = block_diagonal.flatten(-2).flatten(-3, -2)

    def _check_block_size(self, row_count: int, column_count: int) -> None:
        frequency_count = math.prod(n // self._spacing for n in self._periods)
        if frequency_count * row_count * column_count > MAX_ENTRIES:
            raise MethodNotApplicable


def _group_aliases(matrices: Tensor, stride: int) -> Tensor:
    """Reshape (*frequencies, rows, columns) to (*coarse frequencies, aliases, rows, columns)."""
    *periods, row_count, column_count = matrices.shape
    groups = matrices.reshape(
        *(n for p in periods for n in (stride, p // stride)), row_count, column_count
    )
    axis_count = len(periods)
    moved = groups.movedim(
        tuple(range(0, 2 * axis_count, 2)), tuple(range(axis_count, 2 * axis_count))
    )
    return moved.flatten(axis_count, 2 * axis_count - 1)


def _bound_max_eigenvalue(matrices: Tensor) -> Tensor:
    """Return a smooth upper bound on all eigenvalues: a Schatten norm of high order.

    The order is 2^(1 + `_SQUARING_COUNT`), and the norm is taken over all `matrices` together.
    """
    log_bound = matrices.real.new_zeros(())
    for iteration in range(_SQUARING_COUNT + 1):
        frobenius_norm = torch.view_as_real(matrices.resolve_conj()).norm() + 1e-30
        log_bound = log_bound + frobenius_norm.log() / 2**iteration
        if iteration < _SQUARING_COUNT:
            matrices = matrices * (1 / frobenius_norm)
            matrices = matrices @ matrices
    return log_bound.exp()

"""Each gradient method as its paper states it: explicit matrices, from autograd on one row at a time."""

import re

import numpy as np
import torch

from tests import support


def gradients(network, rows, pattern):
    """[rows, entries] for each parameter whose name matches."""
    chosen = {name: one.requires_grad_() for name, one in network.named_parameters() if re.search(pattern, name)}
    each = [
        torch.autograd.grad(support.pair_loss(network, row), chosen.values(), materialize_grads=True) for row in rows
    ]
    return {name: np.array([one[n].flatten().double().numpy() for one in each]) for n, name in enumerate(chosen)}


def flat(parts):
    return np.hstack(list(parts.values()))


def cosines(ours, theirs):
    return ours @ theirs.T / np.outer(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1))


def datainf(pool, references, damping=None):
    scores = 0
    for name, rows in pool.items():
        weight, identity = damping or 0.1 * np.mean(rows**2), np.eye(rows.shape[1])
        inverse = np.mean([np.linalg.inv(np.outer(row, row) + weight * identity) for row in rows], 0)
        scores = scores + rows @ inverse @ references[name].T
    return scores


def bases(network, rows, names):
    """For each linear layer's weight, the Kronecker product of the eigenvectors of its two covariances."""
    layers = {name: network.get_submodule(name.removesuffix(".weight")) for name in names}
    sums = {name: [0, 0] for name, layer in layers.items() if type(layer).__name__ in ("Linear", "Conv1D")}
    sums = {name: one for name, one in sums.items() if name.endswith(".weight")}
    for row in rows:
        seen = {}
        hooks = [
            layers[name].register_forward_hook(lambda _, x, y, name=name, seen=seen: seen.update({name: (x[0], y)}))
            for name in sums
        ]
        loss = support.pair_loss(network, row)
        for name, error in zip(sums, torch.autograd.grad(loss, [seen[name][1] for name in sums]), strict=True):
            # The last token is only predicted.
            factors = [one[0, :-1].detach().numpy() for one in (error, seen[name][0])]
            for side, factor in enumerate(factors[:: -1 if type(layers[name]).__name__ == "Conv1D" else 1]):
                sums[name][side] += factor.T @ factor
        for hook in hooks:
            hook.remove()
    return {name: np.kron(*(np.linalg.eigh(side)[1] for side in sides)) for name, sides in sums.items()}


def ekfac(network, rows, pool, references, damping=None):
    found, scores = bases(network, rows, [name for name in pool if name.endswith(".weight")]), 0
    for name, own in pool.items():
        basis = found.get(name, np.eye(own.shape[1]))
        eigenvalues = np.diag(basis.T @ (own.T @ own / len(own)) @ basis)
        fisher = basis @ np.diag(eigenvalues + (damping or 0.1 * eigenvalues.mean())) @ basis.T
        scores = scores + own @ np.linalg.solve(fisher, references[name].T)
    return scores


def adam_steps(pool, moments):
    def step(name, rows):
        first, second = (moments[f"{kind}/{name}"].flatten().double().numpy() for kind in ("exp_avg", "exp_avg_sq"))
        return (0.9 * first + 0.1 * rows) / np.sqrt(0.999 * second + 0.001 * rows**2 + 1e-8)

    return {name: step(name, rows) for name, rows in pool.items()}

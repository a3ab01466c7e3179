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


def mean_states(network, rows):
    """[rows, width] for each layer: the mean over the tokens that predict a target."""
    each = []
    for row in rows:
        ids, start = support.pair_tokens(row)
        with torch.no_grad():
            layers = network(torch.tensor([ids]), output_hidden_states=True).hidden_states[1:]
        each.append([one[0, start - 1 : -1].mean(0).numpy() for one in layers])
    return dict(enumerate(np.array(each).swapaxes(0, 1)))


def whitened_cosines(blocks, sample):
    """Between all rows, with each block's Mahalanobis product under the sample's damped covariance."""
    products = 0
    for values in blocks.values():
        unit = values / np.linalg.norm(values, axis=1, keepdims=True)
        centred, covariance = unit - unit[sample].mean(0), np.cov(unit[sample].T, bias=True)
        damped = covariance + 3 * np.linalg.eigvalsh(covariance).mean() * np.eye(len(covariance))
        products = products + centred @ np.linalg.solve(damped, centred.T)
    return products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))


def bm25(documents, sample):
    """[document, query] between all rows, with Lucene's idf and the sample's statistics."""
    usual = np.mean([len(documents[one]) for one in sample])
    holders = {word: sum(word in documents[one] for one in sample) for words in documents for word in words}

    def term(word, document):
        count, idf = document.count(word), np.log(1 + (len(sample) - holders[word] + 0.5) / (holders[word] + 0.5))
        return idf * count / (count + 1.5 * (0.25 + 0.75 * len(document) / usual))

    return np.array([[sum(term(word, one) for word in query) for query in documents] for one in documents])


def fusion(views, sample, references):
    """[rows, references], from each view's likeness between all rows. The last view is BM25."""
    total, merits, size = 0, [], len(sample)
    for likeness, least in zip(views, (0, 0, np.log(1 + (size - 0.5) / 1.5) / 2.5 / size**0.5), strict=True):
        standard = ((likeness - likeness[sample].mean(0)) / likeness[sample].std(0).clip(least))[:, references]
        left_out = [np.delete(standard[one], n).mean() for n, one in enumerate(references) if len(references) > 1]
        merits.append(1 + np.clip(np.mean(left_out or [0]) / standard[sample].mean(1).std(), 0, 9))
        total = total + merits[-1] * standard
    return total / sum(merits)

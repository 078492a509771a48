"""Classifier two-sample tests (C2ST): 0.5 where draws cannot be told from the reference."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit

WIDTH, BATCH, STEPS = 64, 256, 1500


def compute_quick_c2st(references, draws):
    """For each of several observations, from (observations, n, D) of each.

    A network learns for a fixed time on four fifths of the draws and as many reference draws,
    whitened by the reference. Its balanced accuracy is taken on all the rest.
    """
    generator = torch.Generator().manual_seed(0)
    references, draws = (torch.tensor(np.array(one)).double() for one in (references, draws))
    centre = references.mean(dim=1, keepdim=True)
    roots = torch.linalg.cholesky(torch.stack([one.T.cov() for one in references]))
    sides = [
        ((one - centre) @ roots.inverse().mT).nan_to_num(30).clamp(-30, 30).float()
        for one in (references, draws)
    ]
    count = draws.shape[1] * 4 // 5
    data = torch.cat([one[:, :count] for one in sides], dim=1)
    signs = torch.tensor([1.0, -1.0]).repeat_interleave(count)
    layers = [
        (torch.randn(len(data), m + 1, n, generator=generator) / m**0.5).requires_grad_()
        for m, n in pairwise([data.shape[2], WIDTH, WIDTH, 1])
    ]

    def compute_logits(rows):
        for k, layer in enumerate(layers):
            rows = torch.baddbmm(layer[:, -1:], rows.relu() if k else rows, layer[:, :-1])
        return rows[..., 0]

    optimizer = torch.optim.AdamW(layers, weight_decay=0.1, fused=True)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.02 * min(1 - step / STEPS, (step + 1) / 50)
        rows = torch.randint(2 * count, (BATCH,), generator=generator)
        optimizer.zero_grad()
        F.softplus(signs[rows] * compute_logits(data[:, rows])).mean(dim=1).sum().backward()
        optimizer.step()
    with torch.no_grad():
        ours = [(compute_logits(one[:, count:]) > 0).float().mean(dim=1) for one in sides]
    return ((1 - ours[0] + ours[1]) / 2).tolist()


def _train_classifier(data, labels, width, batch=200, penalty=1e-4):
    """sbibm's MLPClassifier: its network, seed, batches, Adam and stopping rule, but quicker."""
    rng, sizes = np.random.RandomState(1), [data.shape[1], width, width, 1]
    # A layer is one matrix whose last row is the bias, and all are views of one vector.
    start = [rng.uniform(-1, 1, (m + 1, n)) * np.sqrt(6 / (m + n)) for m, n in pairwise(sizes)]
    weights = np.concatenate(start, axis=None, dtype=np.float32)
    gradient, mean, square, decay = np.zeros((4, len(weights)), np.float32)
    ends = np.cumsum([layer.size for layer in start])[:-1]
    layers, gradients, decays = (
        [part.reshape(-1, n) for part, n in zip(np.split(flat, ends), sizes[1:], strict=True)]
        for flat in (weights, gradient, decay)
    )
    for layer in decays:
        layer[:-1] = penalty / batch

    def forward(rows):
        inputs = [rows]
        for layer in layers[:-1]:
            hidden = inputs[-1] @ layer[:-1] + layer[-1]
            inputs.append(hidden * (hidden > 0))
        return inputs, inputs[-1] @ layers[-1][:-1] + layers[-1][-1]

    data, signs = data.astype(np.float32), np.float32(1 - 2 * labels)[:, None]
    ones, step, best, stalled = np.ones(batch, np.float32), 0, np.inf, 0
    while stalled <= 10 and step < 10_000 * len(data) / batch:
        order = rng.permutation(len(data))
        data, signs, margins, norms = data[order], signs[order], [], []
        for first in range(0, len(data), batch):
            inputs, logits = forward(data[first : first + batch])
            sign = signs[first : first + batch]
            margins.append(sign * logits)
            error = sign * expit(margins[-1]) / len(sign)
            for k in (2, 1, 0):
                gradients[k][:-1], gradients[k][-1] = inputs[k].T @ error, ones[: len(sign)] @ error
                if k:
                    error = np.dot(error, layers[k][:-1].T) * (inputs[k] > 0)
            shrinkage = decay * weights
            norms.append(shrinkage @ weights / 2)
            gradient += shrinkage
            step += 1
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            rate = 0.001 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
            weights -= rate * mean / (np.sqrt(square) + 1e-8)
        loss = np.logaddexp(0, np.concatenate(margins)).mean() + np.mean(norms)
        stalled, best = (stalled + 1) * (loss > best - 1e-4), min(best, loss)
    return lambda rows: forward(rows)[1][:, 0] > 0


def compute_c2st(reference, draws, fold=0):
    """The accuracy, on one of five folds, of sbibm's classifier at telling the two sets apart."""
    from sklearn.model_selection import KFold

    data = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0, ddof=1)
    labels = np.r_[np.zeros(len(reference)), np.ones(len(draws))]
    train, test = list(KFold(5, shuffle=True, random_state=1).split(data))[fold]
    predict = _train_classifier(data[train], labels[train], 10 * data.shape[1])
    return np.mean(predict(data[test]) == labels[test])

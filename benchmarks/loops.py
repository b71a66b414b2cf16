"""Contenders written in PyTorch alone."""

import torch
from torch.utils.data import DataLoader, TensorDataset


def data_loader(task):
    dataset = TensorDataset(torch.from_numpy(task.X), torch.from_numpy(task.y))
    return DataLoader(dataset, batch_size=task.batch_size, shuffle=task.shuffle)


def plain_loop(task, seed, watch):
    """What people write: a DataLoader, the optimizer's defaults, ``item()`` on each loss."""
    module = task.module(seed)
    with watch:
        loader = data_loader(task)
        optimizer = task.optimizer(module.parameters(), lr=task.lr)
        for _ in range(task.epochs):
            total = 0.0
            for X, y in loader:
                optimizer.zero_grad()
                loss = task.loss(module(X), y)
                loss.backward()
                optimizer.step()
                total += loss.item()
    return task.accuracy(module)


def tuned_loop(task, seed, watch, prepare=lambda module: module):
    """What experts write: sliced tensors, a fused optimizer, the loss kept as a tensor."""
    module = task.module(seed)
    forward = prepare(module)
    # Adadelta has no fused kernel, and its foreach form is no faster on a CPU.
    options = {"fused": True} if task.optimizer is torch.optim.Adam else {}
    with watch:
        X, y = torch.from_numpy(task.X), torch.from_numpy(task.y)
        optimizer = task.optimizer(module.parameters(), lr=task.lr, **options)
        for _ in range(task.epochs):
            total = torch.zeros(())
            order = torch.randperm(len(X)) if task.shuffle else torch.arange(len(X))
            for rows in order.split(task.batch_size):
                optimizer.zero_grad()
                run = forward if len(rows) == task.batch_size else module
                loss = task.loss(run(X.index_select(0, rows)), y.index_select(0, rows))
                loss.backward()
                optimizer.step()
                total += loss.detach()
    return task.accuracy(module)


def compiled_loop(task, seed, watch):
    """The hand-tuned loop, with the module under ``torch.compile`` for all but a short batch."""
    return tuned_loop(task, seed, watch, torch.compile)

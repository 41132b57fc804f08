"""Train a diffusion model on a ring of eight Gaussians, and sample it with two solvers and by label."""

import matplotlib.pyplot as plt
import numpy as np

import fusile as fs
from fusile import nn
from fusile.models import Diffusion, ddpm, karras_schedule

MODES, TIME_FEATURES, COUNT = 8, 16, 1000


def main(seed=0):
    weights, noise = fs.random.split(fs.random.key(seed))
    network = nn.MLP([2 + TIME_FEATURES + MODES, 128, 128, 128, 2], nn.silu, key=weights)
    schedule = karras_schedule(40, sigma_min=0.01, sigma_max=20)
    model = Diffusion(network, 2, schedule=schedule, time_features=TIME_FEATURES, classes=MODES, label_dropout=0.6)
    optimizer = fs.optim.Adam(fs.optim.cosine_schedule(1e-2, 4000))
    model, _ = nn.fit(model, fs.data.ring(10240, seed=seed), optimizer=optimizer, epochs=100, batch_size=256, seed=seed)

    labels = np.arange(COUNT) % MODES
    runs = {
        "DDPM, 200 steps": (model.sample(COUNT, key=noise, solver=ddpm, steps=200), None),
        "DPM-Solver++, 15": (model.sample(COUNT, key=noise, steps=15), None),
        "By label, 15": (model.sample(COUNT, labels, key=noise, steps=15), labels),
    }
    figure, panels = plt.subplots(1, 3, figsize=(7, 2.6), sharey=True, layout="constrained")
    for panel, (name, (points, wanted)) in zip(panels, runs.items()):
        distances = np.abs((points @ [1, 1j])[:, None] - 2 * np.exp(2j * np.pi * np.arange(MODES) / MODES))
        modes = distances.argmin(axis=1) if wanted is None else wanted
        is_near = distances[np.arange(COUNT), modes] < 0.2
        print(
            f"{name}: {len(set(modes[is_near]))} of {MODES} modes, {is_near.mean():.1%} of samples within 0.2 of theirs"
        )
        panel.scatter(*points.T, s=3, c="gray" if wanted is None else plt.cm.tab10(wanted))
        panel.set(title=name, xlim=(-2.6, 2.6), ylim=(-2.6, 2.6), aspect="equal")
    figure.savefig("diffusion.png", dpi=90)


if __name__ == "__main__":
    main()

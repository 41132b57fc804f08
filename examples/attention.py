"""Teach three kinds of attention to recall the value that came with a key, then decode a token at a time."""

import matplotlib.pyplot as plt
import numpy as np

import fusile as fs
from fusile import nn

WIDTH, HEADS, SYMBOLS, PAIRS = 32, 2, 16, 8


def sequences(count, seed):
    """Tokens of a key and a value: some pairs, and then their keys again with a blank. Also the values to recall."""
    rng = np.random.default_rng(seed)
    keys = rng.random((count, SYMBOLS)).argsort()[:, :PAIRS]
    values, order = rng.integers(SYMBOLS, size=(count, PAIRS)), rng.random((count, PAIRS)).argsort()
    asked, answers = (np.take_along_axis(x, order, axis=1) for x in (keys, values))
    tokens = np.stack([np.hstack([keys, asked]), SYMBOLS + np.hstack([values, np.full_like(values, SYMBOLS)])], -1)
    return tokens, answers


class Recall(nn.Module):
    embedding: nn.Embedding
    mixer: nn.Module
    head: nn.Linear

    def __call__(self, tokens):
        return self.head(self.mixer(self.embedding(tokens).sum(axis=-2))[:, PAIRS:])

    def decode(self, tokens, state):
        y, state = self.mixer.decode(self.embedding(tokens).sum(axis=-2), state)
        return self.head(y), state


def main():
    first, second, third = fs.random.split(fs.random.key(0), 3)
    embedding, head = nn.Embedding(2 * SYMBOLS + 1, WIDTH, key=first), nn.Linear(WIDTH, SYMBOLS, key=second)
    mixers = [
        nn.LinearAttention(WIDTH, HEADS, causal=True, key=third),
        nn.MultiHeadLatentAttention(WIDTH, HEADS, 24, causal=True, key=third),
        nn.GatedDeltaNet(WIDTH, HEADS, conv_kernel=1, key=third),
    ]
    data, (tokens, answers) = sequences(16384, 0), sequences(256, 1)
    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    for mixer in mixers:
        name, model = type(mixer).__name__, Recall(embedding, mixer, head)
        model, history = nn.fit(model, data, loss=nn.cross_entropy, optimizer=fs.optim.AdamW(1e-2), epochs=1)
        axes.plot(history.step_losses, label=name, linewidth=1)

        state = mixer.new_state(len(tokens)) if hasattr(mixer, "new_state") else mixer.new_cache(2 * PAIRS, len(tokens))
        guesses = []
        for t in range(2 * PAIRS):
            logits, state = model.decode(tokens[:, t : t + 1], state)
            guesses.append(logits.argmax(axis=-1))
        print(f"{name}: recalls {np.mean(np.hstack(guesses[PAIRS:]) == answers):.1%} of held-out values")
    axes.set(xlabel="step", ylabel="cross-entropy")
    axes.legend()
    figure.savefig("attention.png", dpi=90)


if __name__ == "__main__":
    main()

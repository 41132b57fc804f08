"""Train a small transformer to predict the next character of generated sentences, and let it write some."""

import numpy as np

import fusile as fs
from fusile import nn

CONTEXT, WIDTH, HEADS, DEPTH = 32, 32, 2, 2
BATCH, STEPS, EPOCHS, RATE = 16, 100, 5, 5e-3

ANIMALS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "frog": "croaks", "bee": "hums", "wolf": "howls"}
MANNERS = ["old", "small", "hungry", "sleepy", "brave"]
DOINGS = ["waits", "wakes up", "sits", "runs off"]
LETTERS = sorted(set("".join([*ANIMALS, *ANIMALS.values(), *MANNERS, *DOINGS, "the and.\n"])))


def sentences(rng, count):
    """The last word follows from the animal, three words before it, so the model has to attend."""
    lines = []
    for animal in rng.choice(list(ANIMALS), count):
        lines.append(f"the {rng.choice(MANNERS)} {animal} {rng.choice(DOINGS)} and {ANIMALS[animal]}.\n")
    return "".join(lines)


def encode(text):
    return np.array([LETTERS.index(letter) for letter in text])


def batches(seed):
    """An epoch's steps: windows of the text, each with the same window one character later."""
    rng = np.random.default_rng(seed)
    tokens = encode(sentences(rng, 2000))
    for _ in range(STEPS):
        windows = tokens[rng.integers(len(tokens) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT + 1)]
        yield windows[:, :-1], windows[:, 1:]


class Block(nn.Module):
    def __init__(self, key):
        first, second = fs.random.split(key)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiHeadAttention(WIDTH, HEADS, causal=True, rotary=True, key=first)
        self.mlp = nn.MLP([WIDTH, 4 * WIDTH, WIDTH], activation=nn.gelu, key=second)

    def __call__(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """Tokens of shape (batch, T) to the logits of each next one, of shape (batch, T, letters)."""

    def __init__(self, key):
        letters, head, *blocks = fs.random.split(key, 2 + DEPTH)
        self.embedding = nn.Embedding(len(LETTERS), WIDTH, key=letters)
        self.blocks = nn.Sequential([Block(own) for own in blocks])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, len(LETTERS), key=head)

    def __call__(self, tokens):
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


@fs.jit(static="length")
def write(model, window, key, length, temperature=0.5):
    """The tokens that follow a full window. The whole loop is one native call."""

    def extend(window, key):
        token = fs.random.categorical(key, model(window[None])[0, -1] / temperature)
        return np.concatenate([window[1:], token[None]]), token

    return fs.scan(extend, window, fs.random.split(key, length))[1]


def main():
    model, data = Transformer(fs.random.key(0)), list(batches(0))
    model, history = nn.fit(model, data, loss=nn.cross_entropy, optimizer=fs.optim.AdamW(RATE), epochs=EPOCHS)
    print(history, end="\n\n")
    prompt = encode(sentences(np.random.default_rng(1), 2))[-CONTEXT:]
    text = "".join(LETTERS[token] for token in write(model, prompt, fs.random.key(1), 400))
    print(text.rpartition("\n")[0])
    return history


if __name__ == "__main__":
    main()

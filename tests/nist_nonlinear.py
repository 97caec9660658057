"""NIST's nonlinear regression sets: their models, and a reader."""

import jax.numpy as jnp
import numpy as np
from jax.numpy import exp, pi


def rational(b, x):
    top = (len(b) + 1) // 2
    return jnp.polyval(b[:top][::-1], x) / (1 + x * jnp.polyval(b[top:][::-1], x))


def chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def gauss(b, x):
    return b[0] * exp(-b[1] * x) + sum(b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))


def lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def rise(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def enso(b, x):
    waves = ((12, b[1], b[2]), b[3:6], b[6:9])
    return b[0] + sum(c * jnp.cos(2 * pi * x / t) + s * jnp.sin(2 * pi * x / t) for t, c, s in waves)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": rise,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], gauss),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], rational),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], lanczos),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": rise,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
}


def read(folder, name):
    """`x`, `y`, the two starts, the certified parameters and their standard errors."""
    lines = (folder / "nist_nls" / f"{name}.dat").read_text().splitlines()
    first, second, certified, errors = np.array(
        [line.split()[2:] for line in lines[40:60] if line.split()[1:2] == ["="]], float
    ).T
    table = np.loadtxt(lines[60:])
    x, y = (table[:, 1:], np.log(table[:, 0])) if name == "Nelson" else (table[:, 1], table[:, 0])
    return x, y, (first, second), certified, errors

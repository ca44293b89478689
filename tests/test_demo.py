import re

import numpy as np
import pytest
from matplotlib.image import imread
from sklearn.datasets import load_wine

import jaxlayers as jl
from jaxlayers import demo
from tests.reference import normal
from tests.subprocesses import run_python

pytestmark = [pytest.mark.usefixtures("default_promotion"), pytest.mark.one_stack]
X, Y = load_wine(return_X_y=True)


def run_demo(*args):
    code = "import runpy; runpy.run_module('jaxlayers.demo', run_name='__main__')"
    return run_python(code, *args).stdout


def line(output, start):
    return re.search(f"^{start}.*", output, re.MULTILINE)[0]


@pytest.mark.slow
def test_learns_the_digits_twice_alike(tmp_path):
    first, second = run_demo("--plot", tmp_path / "digits.png"), run_demo()
    before, after = map(float, re.findall(r"([\d.]+)%", line(first, "held-out")))
    assert before < 90
    assert after >= 96
    assert line(first, "implementation").endswith(jl.available_implementations()[0])
    assert line(first, "parameters") == line(second, "parameters")
    assert imread(tmp_path / "digits.png").std() > 0


def test_learns_a_file_with_named_classes(tmp_path, capsys):
    np.savez_compressed(tmp_path / "wine.npz", x=X, y=np.array(["a", "b", "c"])[Y])
    outputs = []
    for seed in "01":
        demo.main(["--data", str(tmp_path / "wine.npz"), "--steps", "150", "--seed", seed])
        outputs.append(capsys.readouterr().out)
    assert float(re.search(r"([\d.]+)% after", outputs[0])[1]) > 90
    assert line(outputs[0], "parameters") != line(outputs[1], "parameters")


def test_the_loss_has_the_right_gradient():
    triplets, whole = normal((3, 5, 4), np.float64) / 2, np.arange(5) != 2
    jl.check_gradient(demo.triplet_loss, triplets, whole)
    assert not demo.triplet_loss(triplets, whole).grads[0][:, 2].any()


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.astype(">f8"), Y.astype(">i2")),
        (np.asfortranarray(X), Y.astype(float)),
        (X[:, :, None], Y[:, None]),
    ],
)
def test_other_layouts_read_the_same(tmp_path, x, y):
    np.savez(tmp_path / "data.npz", y=y, notes=np.zeros(1), x=x)
    np.testing.assert_equal(demo.read_npz(tmp_path / "data.npz"), (X, Y))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X, "y": Y}, "needs the arrays x and y, but has X, y"),
        ({"x": X, "y": Y[1:]}, "x has 178 rows and y 177"),
        ({"x": X, "y": np.eye(3)[Y]}, "try y.argmax"),
        ({"x": X, "y": Y.astype(object)}, "y.astype(str)"),
        ({"x": X.astype(str), "y": Y}, "x must hold real numbers"),
        ({"x": np.where(Y[:, None] == 1, np.nan, X), "y": Y}, "row 59 holds NaN"),
        ({"x": X, "y": np.where(Y == 1, np.nan, Y)}, "row 59 holds NaN"),
        ({"x": X, "y": Y * 0}, "y has 1 values"),
        ({"x": X, "y": np.linspace(0, 1, 178)}, "classes that repeat"),
        (b"x,y\n1,2\n", "no whole .npz archive"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, capsys, arrays, message):
    path = tmp_path / "data.npz"
    if isinstance(arrays, dict):
        np.savez(path, **arrays)
    elif arrays:
        path.write_bytes(arrays)
    with pytest.raises(SystemExit):
        demo.main(["--data", str(path)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["missing/plot.png", "plot.txt"])
def test_a_bad_plot_path_fails_before_training(tmp_path, capsys, name):
    with pytest.raises(SystemExit):
        demo.main(["--plot", str(tmp_path / name)])
    assert "--plot needs" in capsys.readouterr().err

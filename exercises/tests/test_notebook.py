"""The notebook runs unsolved, solved and hosted, and its experiments show what its text says."""

import re
import shutil
import subprocess
import sysconfig
import threading
import venv
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from exercises import ROOT, SOURCE_PATH, bugs, build, solutions, training

PATH = ROOT / "notebook.ipynb"
CARTPOLE = eval(solutions.read_cell("student-id").partition("CARTPOLE = ")[2])


@pytest.fixture
def require_full_lab(request):
    if not request.config.getoption("--full-lab"):
        pytest.skip("needs --full-lab")


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def join_printed_text(notebook):
    return "".join(output.get("text", "") for output in list_outputs(notebook))


def count_images(notebook, kind):
    return sum(kind in output.get("data", {}) for output in list_outputs(notebook))


def assert_pendulum_is_learned(notebook, seed_count=4):
    returns = re.findall(r"(\d+) before, and (\d+) after", join_printed_text(notebook))
    assert len(returns) == seed_count
    assert all(int(a) < 200 and int(b) >= 950 for a, b in returns)
    assert count_images(notebook, "image/gif") == 1


def train_seeds(settings, seeds):
    runs = (training.train_agent(CARTPOLE | settings | {"seed": seed}) for seed in seeds)
    return [run.set_index("iteration") for run in runs]


def test_the_committed_notebook_is_the_student_version_of_the_source():
    committed, built = nbformat.read(PATH, 4), build.make_student_notebook()
    sources = [cell.source for cell in committed.cells]
    assert sources == [cell.source for cell in built.cells], "run python -m exercises.build"
    assert len(sources) < 129 / 2 and PATH.stat().st_size < 2e6
    assert not re.search(r"### (BEGIN|END)|prediction = \"\w|diagnosis = \"", "".join(sources))
    assert_pendulum_is_learned(committed)


def test_each_exercise_links_to_the_lines_of_a_definition_in_sauna():
    lines = (ROOT / "sauna.py").read_text("utf-8").splitlines()
    tasks = [cell for cell in nbformat.read(PATH, 4).cells if cell.id.startswith("task-")]
    assert len(tasks) == 13
    for task in tasks:
        name, first = re.findall(r"(\w+)`, lines \d+–\d+\]\(sauna.py#L(\d+)-", task.source)[0]
        assert re.match(rf" *(def|class) {name}\b", lines[int(first) - 1])


def test_it_runs_unsolved_with_the_reference_solutions(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # another test has the other core
    notebook = build.make_student_notebook()
    for cell in notebook.cells:  # one seed of each, for speed
        cell.source = re.sub(r"\[1, 2, 3(, 4)?\]", "[1]", cell.source)
    text = join_printed_text(build.execute_notebook(notebook))
    assert re.findall(r"Exercise (\d+): not attempted", text) == list(map(str, range(1, 14)))
    assert text.count("using the reference") == 9 and text.count("Write your prediction") == 3
    assert not [x for x in list_outputs(notebook) if x.get("name") == "stderr"]
    assert count_images(notebook, "image/png") == count_images(nbformat.read(PATH, 4), "image/png")
    assert_pendulum_is_learned(notebook, seed_count=1)


def test_it_runs_solved_with_the_students_answers(require_full_lab):
    notebook = nbformat.read(SOURCE_PATH, 4)
    text = join_printed_text(NotebookClient(notebook).execute(cwd=SOURCE_PATH.parent))
    assert text.count(": correct.") == 13 and text.count("using your code") == 11
    assert text.count("Fraction of the pairs") == 2
    assert_pendulum_is_learned(notebook)


@pytest.fixture
def server_url(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def hosted_packages(tmp_path, monkeypatch):
    """The empty site-packages of the kernel `hosted`, which also sees this Python's packages."""
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "venv", "platbase": tmp_path / "venv"})
    venv.create(tmp_path / "venv")
    Path(paths["purelib"], "parent.pth").write_text(sysconfig.get_path("purelib"))
    command = ["-m", "ipykernel", "install", "--sys-prefix", "--name", "hosted"]
    subprocess.check_call([Path(paths["scripts"], "python"), *command])
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "venv/share/jupyter"))
    return Path(paths["purelib"])


@pytest.mark.parametrize("kind", ["zip", "zip URL", "git URL"])
def test_the_first_cell_sets_up_a_hosted_notebook(
    require_full_lab, kind, tmp_path, server_url, hosted_packages
):
    archive = tmp_path / "my course.zip"
    subprocess.check_call(["git", "archive", "--prefix=main/", "-o", archive, "HEAD"], cwd=ROOT)
    sources = {"zip": archive, "zip URL": f"{server_url}/my%20course.zip", "git URL": ROOT.as_uri()}
    (directory := tmp_path / "hosted notebook").mkdir()
    notebook = nbformat.read(shutil.copy(PATH, directory), 4)
    setup, imports = notebook.cells[1:3]
    setup.source = setup.source.replace('= "sauna.zip"', f"= {str(sources[kind])!r}")
    notebook.cells = [setup, setup.copy(), imports, nbformat.v4.new_code_cell("sauna.__file__")]
    NotebookClient(notebook, kernel_name="hosted").execute(cwd=directory)
    assert "sauna-course" in notebook.cells[-1].outputs[0].data["text/plain"]
    assert [x.name.partition("-")[0] for x in hosted_packages.glob("*.dist-info")] == ["sauna_rl"]


def test_a_hosted_notebook_without_the_course_names_what_is_missing(tmp_path):
    notebook = nbformat.read(PATH, 4)
    with pytest.raises(CellExecutionError, match="FileNotFoundError.*upload sauna.zip"):
        NotebookClient(notebook).execute(cwd=tmp_path)


@pytest.mark.parametrize(
    "name, replacement",
    [
        ("clipped_surrogate", lambda r, a, d: -r * a),
        ("RunningMedian", solutions.load_reference(7)),
        ("ObservationNormalizer", training.RawObservations),
        ("RewardNormalizer", training.RawRewards),
        ("make_filter", solutions.load_reference(13)),
    ],
)
def test_a_replacement_applies_only_to_its_own_run(name, replacement):
    settings = {"env": "CartPole-v1", "steps": 400, "batch_size": 128, "epochs": 2}
    before = training.train_agent(settings)
    assert not training.train_agent(settings | {name: replacement}).equals(before)
    assert training.train_agent(settings).equals(before)


def test_the_control_rejects_at_its_rate():
    control = training.make_control(solutions.load_reference(8), 0.3)
    run = training.train_agent(CARTPOLE | {"steps": 3000, "epochs": 1, "make_filter": control})
    rate = training.compute_rejection_rate(run.assign(method="random", seed=1))
    assert rate == pytest.approx(0.3, abs=0.03) and run.rejected.nunique() > 2


def test_the_rejection_rate_is_weighted_by_steps():
    columns = {"seed": [1, 1, 2], "env_steps": [10, 40, 60], "rejected": [0.5, 0.1, 0]}
    progress = pd.DataFrame(columns).assign(method="filter")
    assert training.compute_rejection_rate(progress) == pytest.approx(8 / 100)


def test_the_comparison_shows_the_range_of_single_pairs(capsys):
    columns = {"method": list("aabb"), "seed": [1, 2, 1, 2], "return_mean": [10, 40, 20, 25]}
    training.print_comparison(pd.DataFrame(columns), "a", "b")
    text = capsys.readouterr().out
    assert "from -15 to +20" in text and "the mean is +2" in text and "interval: 0.50 [" in text


def test_each_bug_has_its_symptom_on_every_seed(require_full_lab):
    correct = train_seeds({}, range(1, 7))
    runs = {name: train_seeds(bug.settings, range(1, 7)) for name, bug in bugs.BUGS.items()}
    kls, lowest_return = [x.kl.mean() for x in correct], min(x.return_mean.max() for x in correct)
    assert all(x.return_mean.iloc[-1] < 11 for x in runs["sign"])
    assert all(x.kl.mean() > 3 * max(kls) and x.return_mean.max() > 40 for x in runs["clip"])
    assert all(1e-4 < x.kl.mean() < min(kls) / 2 for x in runs["shapes"])
    assert all(25 < x.return_mean.iloc[-1] < lowest_return for x in runs["shapes"])
    assert all(x.kl.abs().max() < 1e-7 and x.return_mean.max() < 30 for x in runs["detach"])
    assert all(x.vex_batch.max() < -1 for x in runs["critic"])
    assert all(x.vex_batch.median() > 0 for x in correct)


def test_units_matter_only_without_normalization(require_full_lab):
    kilometers = {"env": partial(training.make_rescaled_env, "CartPole-v1", 0.001)}
    raw = training.NO_NORMALIZATION
    assert all(x.return_mean.iloc[-1] > 55 for x in train_seeds(kilometers, range(1, 7)))
    assert all(x.return_mean.iloc[-1] < 30 for x in train_seeds(kilometers | raw, range(1, 7)))
    for run in train_seeds(raw, range(1, 7)):
        assert run.return_mean.iloc[-1] > 50 and run.vex_batch.median() < 0

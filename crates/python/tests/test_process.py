"""How the package behaves in a process: threads, signals, forks and imports."""

import multiprocessing
import signal
import subprocess
import sys
import threading

import flcnn
import pytest

SMALL_PARAMETERS = {"recipe": "least-squares", "widths": (32, 32), "img_size": 8, "mirror": False}


def test_other_threads_run_during_training_and_ctrl_c_stops_it(digits):
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
    model = flcnn.Classifier("flcnn-9", epochs=1000, mirror=False)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        model.fit(*digits)
    assert not hasattr(model, "classes_")


def test_callback_receives_each_stage_and_can_stop_training(digits, capsys):
    reported_stages = []
    model = flcnn.Classifier(**SMALL_PARAMETERS, callback=reported_stages.append).fit(*digits)
    assert reported_stages == model.stages_ and [stage["unit"] for stage in reported_stages] == [
        1,
        2,
    ]
    assert capsys.readouterr().err == ""
    with pytest.raises(ZeroDivisionError):
        flcnn.Classifier(**SMALL_PARAMETERS, callback=lambda _: 1 / 0).fit(*digits)


def test_progress_is_printed_in_a_notebook(digits, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    flcnn.Classifier(**SMALL_PARAMETERS).fit(*digits)
    stderr = capsys.readouterr().err
    assert "\r" in stderr and "%" in stderr and "stage 2/2 done" in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_predicts_and_trains(digits):
    model = flcnn.Classifier(**SMALL_PARAMETERS).fit(*digits)
    expected = model.score(*digits)

    def predict_and_train():
        assert model.score(*digits) == expected == model.fit(*digits).score(*digits)

    child = multiprocessing.get_context("fork").Process(target=predict_and_train, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_package_needs_only_numpy_and_the_command_does_not_import_it():
    program = """
import sys
sys.modules.update(sklearn=None, PIL=None)
import flcnn.__main__
assert "numpy" not in sys.modules
import numpy
images = numpy.random.default_rng(0).random((20, 8, 8))
assert len(flcnn.Classifier().fit(images, [0, 1] * 10).predict(images)) == 20
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_wheel_installs_the_command(run_command):
    assert run_command("demo")[0]["test_accuracy"] > 0.8
    assert "--mirror" in run_command("completions", "bash")[0]["script"]

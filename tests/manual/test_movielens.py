"""The example, and the reader of its users' files."""

import re
import sys

import movielens_data
import pytest
from support import ROOT, background, kill, run, shardwell, wait_for

EXAMPLE = ROOT / "examples/movielens.py"
RATINGS = [(1, 10, 4.5), (1, 20, 3.0), (2, 10, 0.5), (2, 30, 5.0), (3, 20, 2.0)]
CLEAN = "userId,movieId,rating\n" + "".join(f"{u},{m},{r}\n" for u, m, r in RATINGS)


@pytest.fixture(scope="module")
def demo():
    return shardwell("run", "--servers", 2, EXAMPLE)


def rmse(done):
    return float(re.search(r"test RMSE (\S+)", done.stdout)[1])


def test_float16_rows_lose_next_to_nothing(demo):
    assert rmse(run(sys.executable, EXAMPLE, "--dtype", "float16")) < rmse(demo) + 0.003


@pytest.mark.parametrize("mode", ["sync", "async", "bounded", "geo"])
def test_four_workers_learn_in_every_mode(mode):
    done = shardwell("run", "--servers", 2, "--workers", 4, EXAMPLE, "--mode", mode)
    assert (done.returncode, done.stdout.count("RMSE")) == (0, 1), done.stderr
    # Biases alone reach 0.882. What geo reaches depends on how the workers' exchanges interleave.
    assert rmse(done) < (0.89 if mode == "geo" else 0.882)


def test_a_killed_run_resumes_to_the_same_result(demo, tmp_path):
    command = (sys.executable, EXAMPLE, "--checkpoint", tmp_path)
    with background(*command) as first:
        wait_for(lambda: any(it.stem >= "checkpoint-00000003" for it in tmp_path.glob("*.json")))
        kill(first.pid)
    done = run(*command)
    assert re.search("resuming after epoch [3-9]", done.stdout)
    assert done.stdout.splitlines()[-7:] == demo.stdout.replace("[0] ", "").splitlines()[-7:]


def test_the_demo_beats_biases_alone(demo):
    done = demo
    assert done.returncode == 0, done.stderr
    assert "100,004 ratings, 2 servers" in done.stdout
    assert rmse(done) <= 0.879
    assert len(re.findall(r"\] +\d\.\d\d  \w", done.stdout)) == 5
    assert "100%" in done.stderr


def test_a_users_own_files(tmp_path):
    (tmp_path / "ratings.csv").write_text(CLEAN)
    (tmp_path / "movies.csv").write_text('movieId,title,genres\n30,"Thirty, The (1999)",Drama\n')
    done = run(sys.executable, EXAMPLE, tmp_path / "ratings.csv", "--epochs", 1)
    assert "5 ratings, 1 server" in done.stdout
    assert done.stdout.endswith("  Thirty, The (1999)\n")


@pytest.mark.parametrize(("name", "separator"), [("u.item", "|"), ("movies.dat", "::")])
def test_titles_come_from_the_downloaded_list_of_movies(tmp_path, name, separator):
    (tmp_path / "ratings").write_text(CLEAN)
    line = separator.join(["30", 'Misérables: "Les" (1995)', "Drama|War"])
    (tmp_path / name).write_text(line + "\n", encoding="latin-1")
    titles = movielens_data.from_file(tmp_path / "ratings").titles
    assert titles == {10: "movie 10", 20: "movie 20", 30: 'Misérables: "Les" (1995)'}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(",", "\t").encode(),
        "".join(f"{u}\t{m}\t{r}\t881250949\n" for u, m, r in RATINGS).encode(),
        "".join(f"{u}::{m}::{r}::978300760\r\n" for u, m, r in RATINGS).encode(),
        (
            "Ratings\t\t\t\n" + "".join(f"{u}\t{m}\t{r}\t8.8E+08\t\n" for u, m, r in RATINGS)
        ).encode(),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        CLEAN.replace(",", " , ").replace("\n", ",\n\n").encode(),
        ("Évaluations\n\n" + CLEAN.replace("userId,movieId", '"User ID",ITEM_ID')).encode("cp1252"),
        ("rating,x,movie,user\n" + "".join(f"{r},,{m}.0,{u}\n" for u, m, r in RATINGS)).encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (path := tmp_path / "ratings.csv").write_bytes(content)
    read = movielens_data.from_file(path)
    assert list(zip(read.users, read.movies, read.stars, strict=True)) == RATINGS


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (None, "cannot read"),
        ("", "with a header"),
        (CLEAN.encode("utf-16").decode("latin-1"), "UTF-8"),
        (CLEAN.partition("\n")[2], "with a header"),
        (CLEAN.partition("\n")[0], "too few"),
        (CLEAN + "4,10,good\n", ":7: the rating 'good'"),
        (CLEAN + "4,10,nan\n", ":7: the rating 'nan'"),
        ("1\t10\tn/a\t5\n" + "1\t10\t4\t5\n" * 5, ":1: the rating 'n/a'"),
        ("1::::4::5\n" + "1::10::4::5\n" * 5, ":1: movieId is missing"),
        (CLEAN + "4,2.000,1\n", ":7: the id '2.000' was formatted"),
        (CLEAN + "1.2E+11,10,1\n", ":7: the id .* was formatted"),
        (CLEAN + "4,,1\n", ":7: movieId is missing"),
        (CLEAN + "4,10,4,5\n", ":7: more cells"),
        (CLEAN + '4,10,"4,500"\n', ":7: the comma"),
        (CLEAN + '4,10,"4\n', "not valid CSV"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, why):
    if content is not None:
        (tmp_path / "ratings.csv").write_text(content)
    with pytest.raises(movielens_data.DataError, match=why):
        movielens_data.from_file(tmp_path / "ratings.csv")

from tidegate._libraries import is_library_file


def test_what_is_installed_into_any_folder_is_a_library_and_what_lies_beside_it_is_not(
    tmp_path, monkeypatch
):
    (tmp_path / "kit-1.0.dist-info").mkdir()
    (tmp_path / "kit-1.0.dist-info/RECORD").write_text("kit/a.py,sha256=x,1\nlone.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = ["kit/b/c.py", "lone.py", "handler.py", "kitchen/a.py"]
    assert [name for name in names if is_library_file(str(tmp_path / name))] == names[:2]

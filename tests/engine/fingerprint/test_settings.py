"""What a script sets in a library: that it counts, and that no worker runs without it."""

from jobs import environment, run, script


def printed(tmp_path, code, **libraries):
    for name, text in libraries.items():
        script(tmp_path / f"site-packages/{name}.py", text)
    variables = environment(PYTHONPATH=str(tmp_path / "site-packages"))
    return run(script(tmp_path / "project/job.py", code), cwd=tmp_path / "project", env=variables)


def test_a_setting_counts_if_only_fn_kwargs_reach_its_library(tmp_path):
    code = """
        import tones
        from prefect_chunks import map_direct
        tones.TONE = {}
        def f(row, speak): return {{"said": speak()}}
        print(*map_direct(range(2), f, "out", fn_kwargs={{"speak": tones.speak}}).load()["said"])
        """
    library = "TONE = 0\ndef speak(): return TONE"
    said = [printed(tmp_path, code.format(tone), tones=library).stdout for tone in (1, 2)]
    assert said == ["1 1\n", "2 2\n"]


def test_a_step_stays_here_if_a_worker_cannot_repeat_a_setting(tmp_path):
    code = """
        import tones
        from prefect_chunks import map_direct
        tones.load()
        tones.set_tone(2)
        def f(row): return {"said": tones.speak()}
        print(*map_direct(range(2), f, "out").load()["said"])
        """
    library = """
        STATE = {}
        def load(): STATE["voice"] = {}
        def set_tone(tone): STATE["voice"]["tone"] = tone
        def speak(): return STATE.get("voice", {}).get("tone", 0)
        """
    done = printed(tmp_path, code, tones=library)
    assert done.stdout == "2 2\n"
    assert "tones.set_tone fails there with KeyError('voice')" in done.stderr


def test_two_steps_share_a_worker_in_which_a_thing_is_registered_once(tmp_path):
    code = """
        import tones
        from prefect_chunks import map_direct, step
        tones.register_tone("low")
        def f(row): return {"a": len(tones.TONES)}
        def g(row): return {"b": len(tones.TONES) + row["a"]}
        print(*map_direct(range(2), [step(f, workers=1), step(g, workers=1)], "out").load()["b"])
        """
    library = """
        TONES = []
        def register_tone(name):
            if name in TONES:
                raise ValueError(f"{name} is already registered")
            TONES.append(name)
        """
    assert printed(tmp_path, code, tones=library).stdout == "2 2\n"

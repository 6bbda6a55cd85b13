"""Writing ws.p, and reading other people's."""

import os
import pickle
import pickletools
import stat
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import lunar_lander as ll
from helpers import DATA_DIRECTORY, LANDER, assert_arrays_equal, make_random_weights

WEIGHTS = make_random_weights()
VERSION_1 = """
80025d710028636e756d70790a61727261790a71015d7102285d7103473fe0000000000000615d7104473fe00000000000
00615d7105473fe0000000000000615d7106473fe0000000000000615d7107473fe0000000000000615d7108473fe00000
00000000615d7109473fe0000000000000615d710a473fe000000000000061655807000000666c6f61743332710b86710c
52710d68015d710e473fe000000000000061680b86710f52711068015d71115d7112473fe00000000000006161680b8671
1352711468015d7115473fe000000000000061680b86711652711768015d71185d711928473fe0000000000000473fe000
0000000000473fe0000000000000473fe00000000000006561680b86711a52711b68015d711c28473fe000000000000047
3fe0000000000000473fe0000000000000473fe000000000000065680b86711d52711e652e
"""


def make_python2_pickle(weights):
    """What cPickle.dump writes by default: protocol 0, with the data in escaped strings."""
    text = "(lp1\n"
    for array in weights:
        shape = "".join(f"I{size}\n" for size in array.shape)
        text += (
            "cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
            f"(I1\n({shape}tcnumpy\ndtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntb"
            f"I00\nS{repr(array.tobytes())[1:]}\ntba"
        )
    return (text + ".").encode()


FORMATS = {f"protocol {n}": pickle.dumps(WEIGHTS, n) for n in range(6)} | {
    "Python 2": make_python2_pickle(WEIGHTS),
    "Python 2 on Windows": make_python2_pickle(WEIGHTS).replace(b"\n", b"\r\n"),
    "NumPy 1": pickle.dumps(WEIGHTS, 3).replace(b"numpy._core", b"numpy.core"),
    "tuple": pickle.dumps(tuple(WEIGHTS)),
    "float64": pickle.dumps([array.astype(float) for array in WEIGHTS]),
    "big-endian": pickle.dumps([array.astype(">f4") for array in WEIGHTS], 4),
    "Fortran order": pickle.dumps([np.asfortranarray(array) for array in WEIGHTS], 4),
    "Fortran order, protocol 5": pickle.dumps([np.asfortranarray(array) for array in WEIGHTS], 5),
    "nested lists": pickle.dumps([array.tolist() for array in WEIGHTS]),
    "biases in rows": pickle.dumps([np.atleast_2d(array) for array in WEIGHTS]),
    "the handout's layout": pickle.dumps([array.T for array in WEIGHTS]),
    "the handout's, with columns": pickle.dumps([np.atleast_2d(array).T for array in WEIGHTS]),
    "an array of arrays": pickle.dumps(np.array(WEIGHTS, object)),
    "lists of rows and scalars": pickle.dumps([list(array) for array in WEIGHTS]),
}


@pytest.fixture
def load_content():
    lander = ll.inspect_environment(LANDER)

    def load_content(content):
        Path("w.p").write_bytes(content)
        return ll.load_weights("w.p", lander)

    return load_content


@given(st.integers(1, 6), st.integers(1, 6), st.data())
def test_save_then_load_is_exact(h1, h2, data):
    numbers = st.floats(width=32, allow_nan=False, allow_infinity=False)
    template = make_random_weights((8, h1, h2, 4))
    weights = [data.draw(arrays(np.float32, array.shape, elements=numbers)) for array in template]
    ll.save_weights("w.p", weights)
    assert_arrays_equal(ll.load_weights("w.p"), weights)
    assert_arrays_equal(pickle.loads(Path("w.p").read_bytes()), weights)


def test_saved_file_needs_only_what_python_2_and_numpy_1_have():
    ll.save_weights("w.p", WEIGHTS)
    operations = list(pickletools.genops(Path("w.p").read_bytes()))
    assert max(opcode.proto for opcode, _, _ in operations) == 2
    assert {name for opcode, name, _ in operations if opcode.name == "GLOBAL"} == {"numpy array"}


def test_saved_file_has_the_permissions_of_any_new_file():
    ll.save_weights("w.p", WEIGHTS)
    Path("plain").touch()
    assert os.stat("w.p").st_mode == os.stat("plain").st_mode


@pytest.mark.skipif(os.name != "posix", reason="Windows has no modes or umask")
def test_replaced_file_keeps_its_permissions_and_its_link_but_not_its_date():
    Path("w.p").touch()
    os.chmod("w.p", 0o644)
    os.utime("w.p", (0, 0))
    Path("link.p").symlink_to("w.p")
    umask = os.umask(0o077)
    ll.save_weights("link.p", WEIGHTS)
    os.umask(umask)
    assert stat.S_IMODE(os.stat("w.p").st_mode) == 0o644 and os.stat("w.p").st_mtime > 0
    assert Path("link.p").is_symlink() and sorted(os.listdir()) == ["link.p", "w.p"]


def test_the_widest_network_round_trips():
    weights = make_random_weights((8, 1024, 1024, 4))
    ll.save_weights("w.p", weights)
    assert_arrays_equal(ll.load_weights("w.p", ll.inspect_environment(LANDER)), weights)


def test_format_version_1_opens(load_content):
    """Byte for byte what that version writes for a network with one unit in each layer."""
    expected = [
        np.full(array.shape, 0.5, np.float32) for array in make_random_weights((8, 1, 1, 4))
    ]
    assert_arrays_equal(load_content(bytes.fromhex(VERSION_1)), expected)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_numpy_1_26_wrote_opens(load_content, protocol):
    template = make_random_weights((8, 2, 3, 4))
    expected = [np.arange(each.size, dtype="f4").reshape(each.shape) / 4 for each in template]
    assert_arrays_equal(
        load_content((DATA_DIRECTORY / f"numpy-1.26-protocol-{protocol}.p").read_bytes()), expected
    )


@pytest.mark.parametrize("name", FORMATS)
def test_other_peoples_formats_load(load_content, name):
    assert_arrays_equal(load_content(FORMATS[name]), WEIGHTS)
    assert_arrays_equal(ll.load_weights("w.p"), WEIGHTS)  # as load_policy does, with no environment


@given(st.lists(st.integers(1, 3), min_size=4, max_size=4))
def test_a_transposed_file_loads_as_its_transpose_unless_it_fits_both_ways(sizes):
    weights = make_random_weights(sizes)
    transposed = [array.T for array in weights]
    ll.save_weights("w.p", transposed)
    assert_arrays_equal(ll.load_weights("w.p"), transposed if len(set(sizes)) == 1 else weights)


BAD_FILES = {
    "is empty": b"",
    "truncated": FORMATS["protocol 2"][:300],
    "not a pickle": b"W1,b1\n0.5,0.25\n",
    "not finite": pickle.dumps([array.astype(float) * 1e300 for array in WEIGHTS]),
    r"found \[\(5, 8\), \(5,\), \(5, 3\)": pickle.dumps([WEIGHTS[0].T, *WEIGHTS[1:]]),
    "holds a dict": pickle.dumps(dict(enumerate(WEIGHTS))),
    r"found \[\(4, 5\).*expected \[\(8, H1\)": pickle.dumps(make_random_weights((4, 5, 3, 2))),
    r"found \[\(8, 5\), \(5,\)\]": pickle.dumps(WEIGHTS[:2]),
    r"\(4, 4\), \(4,\)\]; expected": pickle.dumps([*WEIGHTS, np.eye(4), np.ones(4)]),
    "up to 1,024": pickle.dumps(make_random_weights((8, 1025, 1, 4))),
    "limit of 1,024": pickle.dumps(make_random_weights((8, 2000, 2000, 4))),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_get_a_message_that_names_the_cause(load_content, message):
    with pytest.raises(ll.Failure, match=message):
        load_content(BAD_FILES[message])


OTHER_LAYOUTS = {
    "pairs": list(zip(WEIGHTS[::2], WEIGHTS[1::2], strict=True)),
    "ragged": [[[1, 2], [3]]] * 6,
    "with a name": ["mine", *WEIGHTS],
    "text": [array.astype(str) for array in WEIGHTS],
    "complex": [array * 1j for array in WEIGHTS],
    "one array": WEIGHTS[0],
    "a number": 5,
    "nothing": None,
    "a set": {1},
}


@pytest.mark.parametrize("name", OTHER_LAYOUTS)
def test_intact_pickle_of_another_layout_is_not_called_damaged(load_content, name):
    with pytest.raises(ll.Failure, match=r"list of arrays|do not fit"):
        load_content(pickle.dumps(OTHER_LAYOUTS[name]))


def make_doubling_pickle(part, depth):
    for _ in range(depth):
        part = [part, part]
    return pickle.dumps(part)


MEMORY_BOMBS = {
    "shared lists": make_doubling_pickle(0.5, 40),
    "shared arrays": make_doubling_pickle(np.zeros(1000, np.float32), 30),
    "shared tuples as a key": b"})" + b"2\x86" * 60 + b"Ns.",
    "a false length of bytearray": b"\x80\x05\x96" + (2**29).to_bytes(8, "little") + b".",
    "a false length of bytes": b"\x80\x04\x8e" + (2**29).to_bytes(8, "little") + b".",
    "a far memo slot": b"\x80\x02Nr\xff\xff\xff\x0f.",
    "many empty rows": pickle.dumps(np.zeros((10**7, 0))),
    "a list that holds itself": b"]2a.",
}


@pytest.mark.parametrize("name", MEMORY_BOMBS)
def test_small_file_cannot_take_much_memory(load_content, name):
    tracemalloc.start()
    with pytest.raises(ll.Failure):
        load_content(MEMORY_BOMBS[name])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 * 2**20


def test_memo_key_large_enough_to_collide_is_refused(load_content):
    content = pickle.dumps([array.tolist() for array in WEIGHTS], 0)
    with pytest.raises(ll.Failure, match="damaged"):
        load_content(content.replace(b"p0\n", b"p%d\n" % (2**61 - 1)))


def test_endless_opcodes_hit_the_budget(load_content):
    with pytest.raises(ll.Failure, match="limit of 1,024"):
        load_content(b"N0" * 2**24)


def test_oversized_file_is_refused(load_content):
    with pytest.raises(ll.Failure, match="limit of 64 MB"):
        load_content(bytes(64 * 2**20 + 1))


def test_pickle_that_names_a_function_runs_nothing(load_content):
    with pytest.raises(ll.Failure, match=r"refused 'os\.mkdir'"):
        load_content(b"cos\nmkdir\n(S'ran'\ntR.")
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
@settings(max_examples=600)
@given(
    st.sampled_from(list(FORMATS)), st.integers(0, 5000), st.integers(0, 4), st.binary(max_size=4)
)
def test_damaged_bytes_give_usable_weights_or_one_clean_line(
    load_content, name, index, deleted_count, patch
):
    content = FORMATS[name]
    index %= len(content)
    try:
        weights = load_content(content[:index] + patch + content[index + deleted_count :])
    except ll.Failure as failure:
        assert str(failure).startswith("cannot use w.p: ") and "\n" not in str(failure)
    else:
        assert np.isfinite(np.concatenate(weights, None)).all() and ll.compute_logits(
            weights, np.zeros(8)
        ).shape == (4,)

import pytest

from strata_patches.replace import PatchError, replace


def test_a_patch_applies_once_and_only_to_what_it_expects():
    class Target:
        @classmethod
        def double(cls, value):
            return 2 * value

    for _ in range(2):
        replace(Target, "double", expects=("value",))(lambda stock, cls, value: stock(cls, value) + 1)

    assert Target.double(3) == 7
    for name, expects in (("double", ("amount",)), ("triple", ())):
        with pytest.raises(PatchError, match=f"Target.{name}"):
            replace(Target, name, expects=expects)(print)


def test_a_patch_applies_once_under_another():
    class Target:
        def word(self):
            return "a"

    for module in "bcbc":

        def patch(stock, self, letter=module):
            return stock(self) + letter

        patch.__module__ = module
        replace(Target, "word")(patch)

    assert Target().word() == "abc"

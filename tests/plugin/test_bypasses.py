"""The search for those who hold a patch's target finds each kind."""

from types import ModuleType

from tests.support.bypasses import holders


def test_a_bound_method_and_an_import_are_found_and_a_plain_instance_is_not():
    class Sampler:
        def native(self):
            pass

    sampler = Sampler()
    assert list(holders(Sampler.native)) == []
    sampler.forward = sampler.native
    caller, package = ModuleType("caller"), ModuleType("package")
    caller.native = package.native = Sampler.native
    package.__all__ = ["native"]
    assert sorted(holders(Sampler.native)) == ["Sampler", "caller"]

import gc
import weakref

from fusile.frontend import trees


def test_attributes_come_from_all_slots_and_keep_no_class_alive():
    class Base:
        __slots__ = ("first", "unset")

    class Derived(Base):
        pass

    instance = Derived()
    assert trees.attributes_of(instance) == {}
    instance.first, instance.second = 1, 2
    assert trees.attributes_of(instance) == {"first": 1, "second": 2}
    kind, number = weakref.ref(Derived), id(Derived)
    del instance, Derived
    gc.collect()
    assert kind() is None and number not in trees._SLOTS

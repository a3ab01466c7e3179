"""A variant type for which the generator writes one sentence."""

from collections.abc import Mapping
from dataclasses import replace
from random import Random

from rowsift_services.plugins import Item, Plan, VariantType


class Aside(VariantType):
    """A remark that has no bearing on the answer is put before the context. The choices and the answer stay."""

    def plan(self, original: Item, random: Random) -> Plan:
        return Plan({"remark": "one sentence on the setting, which does not help to answer"})

    def assemble(self, original: Item, texts: Mapping[str, str], random: Random) -> Item:
        return replace(original, context=f"{texts['remark']} {original.context}")

    def fault(self, original: Item, variant: Item) -> str | None:
        if not variant.context.endswith(original.context) or variant.answer != original.answer:
            return "more than a remark is new"
        return "the remark gives the answer away" if original.answer in variant.context else None

    def disassemble(self, original: Item, variant: Item) -> Mapping[str, str]:
        return {"remark": variant.context.removesuffix(original.context).strip()}

"""The user can list, promote and roll back variants, from the TUI or with `prime archive`."""

from prime.core.adapters import read_adapter
from prime.core.errors import UsageError
from prime.runtime.runtime import Runtime
from prime.store.changes import Change
from prime.variants import evidence
from prime.variants.promotions import promoted_files
from prime_archive.variant import ROOT, Variant


def variant_rows(runtime: Runtime, *variants: Variant) -> list[evidence.VariantRow]:
    """Return a row of evidence for each of these variants, or for the whole archive."""
    # With no model set, Prime usually picks the one that it picked last time.
    latest = runtime.store.latest(limit=1)
    last_model = runtime.store.options(latest[0].id).get("model") if latest else None
    usual = runtime.settings(variant=ROOT).model or last_model

    def model_of(variant: Variant) -> str | None:
        own = runtime.settings(variant=variant).model if "model" in variant.settings else None
        return own or usual

    archive = runtime.archive
    return [evidence.row(archive, each, model_of(each)) for each in variants or archive.all()]


def promote(runtime: Runtime, variant: Variant) -> Change:
    """Promote a variant for the user. If it has passed the gate and waits, approve that."""
    runtime.archive.is_trusted(variant)  # This raises if its code cannot run.
    if adapter := variant.settings.get("adapter"):
        read_adapter(runtime.home.adapter_folder(adapter))  # This raises if it is damaged.
    changes = runtime.store.changes
    for change in changes.latest(1, origin=variant.id, status="proposed"):
        if changes.files(change.id)[0] == promoted_files(changes):
            runtime.users_editor().approve(change)
            return changes.find(change.id)
    why = "It is unproven, as this promotion skipped the gate."
    if not variant.parent:
        why = "The harness is as shipped again."
    return runtime.archive.promotions.promote(variant, why, "user")


def roll_back(runtime: Runtime) -> Change:
    """Make the variant before the active one active again."""
    if not (change := runtime.archive.promotions.roll_back("", "user")):
        raise UsageError("The root variant is active, so there is nothing to roll back.")
    return change

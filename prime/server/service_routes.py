"""These routes serve blobs, schedules and published apps."""

from fastapi import APIRouter, Request, Response

from prime.core.errors import Forbidden
from prime.server.request_guard import Person
from prime.server.schemas import DONE, NewSchedule, json_response, returns
from prime.server.service import Service
from prime.store.schedules import Schedule
from prime.tools.blobs import Blob, BlobStore

# Whatever a file holds, no browser runs it on the API's origin.
_DOWNLOAD_HEADERS = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["services"])
    store = service.store
    blobs = BlobStore(service.home, service.settings.blobs_url)

    @router.get("/blobs", **returns(list[Blob]))
    async def listing(person: Person, audience: str | None = None, prefix: str = "") -> Response:
        """What cells know as `blobs`."""
        return json_response(await blobs.list(service.audience(person, audience), prefix))

    @router.get("/blobs/{key:path}", response_class=Response)
    async def download(person: Person, key: str, audience: str | None = None) -> Response:
        content = await blobs.get(service.audience(person, audience), key)
        return Response(content, headers=_DOWNLOAD_HEADERS, media_type="application/octet-stream")

    @router.put("/blobs/{key:path}", **DONE)
    async def upload(
        person: Person, key: str, request: Request, audience: str | None = None
    ) -> None:
        await blobs.put(audience := service.audience(person, audience), key, await request.body())
        service.audit(person, "put blob", str(audience), key)

    @router.delete("/blobs/{key:path}", **DONE)
    async def delete(person: Person, key: str, audience: str | None = None) -> None:
        await blobs.delete(audience := service.audience(person, audience), key)
        service.audit(person, "delete blob", str(audience), key)

    @router.get("/schedules", **returns(list[Schedule]))
    def schedules(person: Person) -> Response:
        return json_response(
            [
                each.without_options()
                for each in store.schedules.all(service.visible_audiences(person))
            ]
        )

    @router.post("/schedules", **returns(Schedule, 201))
    def schedule(person: Person, new: NewSchedule) -> Response:
        made = store.schedules.add(
            new.cron,
            new.zone,
            new.task,
            owner=person,
            audience=service.audience(person, new.audience),
            workspace=str(service.workspace_for("", new.cwd)),
            options=service.options(new.options()),
        )
        service.audit(person, "schedule", made.id, made.cron)
        return json_response(made.without_options(), 201)

    @router.delete("/schedules/{schedule}", **DONE)
    def unschedule(person: Person, schedule: str) -> None:
        store.schedules.remove(schedule, service.visible_audiences(person))
        service.audit(person, "unschedule", schedule)

    @router.get("/apps")
    def apps(person: Person) -> list[dict[str, str | None]]:
        return [
            {name: getattr(app, name) for name in ("id", "name", "owner", "audience")}
            | {"url": app.url(service.settings)}
            for app in store.apps.all(service.visible_audiences(person))
        ]

    @router.delete("/apps/{app}", **DONE)
    def unpublish(person: Person, app: str) -> None:
        found = store.apps.get(app, service.visible_audiences(person))
        if not service.may_manage(person, found.owner, found.audience):
            raise Forbidden(f"Only {found.owner} can remove this app.")
        store.apps.remove(found)
        service.audit(person, "unpublish", app)

    return router

"""Reads and patches the one node that the `kubernetes` sink is about."""

from typing import Any
from urllib.parse import quote

from gpustream.net.kubernetes_access import MERGE_PATCH, STRATEGIC_PATCH, ApiAccess, Refused


class NodeApi:
    """Each method returns the node as the server then has it, or raises GpustreamError."""

    def __init__(self, access: ApiAccess, name: str) -> None:
        self.access, self.name = access, name

    async def read(self, part: str | None = None) -> dict[str, Any]:
        """Return the node. Without the right to `get` it, send an empty patch to `part` of it."""
        try:
            return await self._call("GET", "", None)
        except Refused as error:
            if error.status != 403 or part is None:
                raise
        return await self.patch(part, {})

    async def patch(self, part: str, changes: object, is_dry_run: bool = False) -> dict[str, Any]:
        """Patch the node itself if `part` is empty, or else its `/status`."""
        suffix = f"{part}?dryRun=All" if is_dry_run else part
        return await self._call("PATCH", suffix, changes, STRATEGIC_PATCH if part else MERGE_PATCH)

    async def _call(
        self, method: str, suffix: str, content: object, patch_type: str = MERGE_PATCH
    ) -> dict[str, Any]:
        path = f"/api/v1/nodes/{quote(self.name, safe='')}{suffix}"
        try:
            return await self.access.call(method, path, content, patch_type)
        except Refused as error:
            advice = "; set `node`, or NODE_NAME" if error.status == 404 else ""
            raise Refused(f"{error}{advice}", error.status) from None

"""The client's methods for what an account keeps beside its turns, and for finding things."""

from collections.abc import Mapping, Sequence

from ..contracts import pb
from ..contracts.text import well_formed
from .connection import Connection


class Resources(Connection):
    async def list_sessions(
        self,
        *,
        user: str = "",
        labels: Mapping[str, str] | None = None,
        workspace: str | None = None,
        order_by: str = "create_time",
        limit: int | None = None,
    ) -> list[pb.Session]:
        """The account's sessions, newest first by `create_time` or `update_time`."""
        request = pb.ListSessionsRequest(
            user=user, labels=labels, workspace=workspace, order_by=order_by
        )
        return await self.list_all(self.turns.ListSessions, request, "sessions", limit)

    async def list_turns(
        self,
        *,
        session_id: str = "",
        user: str = "",
        states: Sequence[pb.TurnState.ValueType] = (),
        limit: int | None = None,
    ) -> list[pb.Turn]:
        """The account's turns, newest first, or one session's, oldest first."""
        request = pb.ListTurnsRequest(session_id=session_id, user=user, states=states)
        return await self.list_all(self.turns.ListTurns, request, "turns", limit)

    async def put_agent(self, name: str, agent: pb.Agent) -> pb.StoredAgent:
        """Store an agent under a name. A change makes a new version."""
        request = pb.PutAgentRequest(name=name, agent=agent)
        return (await self.call(self.turns.PutAgent, request)).stored_agent

    async def get_agent(self, name: str) -> pb.StoredAgent:
        """A stored agent. `support` gives the latest version, and `support@3` that one."""
        return (await self.call(self.turns.GetAgent, pb.GetAgentRequest(name=name))).stored_agent

    async def list_agents(self) -> list[pb.StoredAgent]:
        """The latest version of each stored agent."""
        return await self.list_all(self.turns.ListAgents, pb.ListAgentsRequest(), "stored_agents")

    async def delete_agent(self, name: str) -> None:
        """Withdraw the name. Sessions that use it go on."""
        await self.call(self.turns.DeleteAgent, pb.DeleteAgentRequest(name=name))

    async def list_notes(self, *, workspace: str = "", user: str = "") -> list[pb.Note]:
        """One user's notes, or without a user the shared ones."""
        request = pb.ListNotesRequest(workspace=workspace, user=user)
        return await self.list_all(self.turns.ListNotes, request, "notes")

    async def put_note(
        self, name: str, text: str, *, workspace: str = "", user: str = ""
    ) -> pb.Note:
        """Create or replace a user's note, or without a user a shared one."""
        request = pb.PutNoteRequest(
            workspace=workspace, user=user, name=name, text=well_formed(text)
        )
        return (await self.call(self.turns.PutNote, request)).note

    async def delete_note(self, name: str, *, workspace: str = "", user: str = "") -> None:
        """Delete a user's note, or without a user a shared one."""
        await self.call(
            self.turns.DeleteNote, pb.DeleteNoteRequest(workspace=workspace, user=user, name=name)
        )

    async def put_credential(
        self, name: str, secret: str | None = None, *, user: str = "", oauth: pb.OAuth | None = None
    ) -> pb.Credential:
        """Store a user's or the account's secret for a configured MCP server, tool or provider."""
        if (secret is None) == (oauth is None):
            raise TypeError("give either `secret` or `oauth`")
        request = pb.PutCredentialRequest(name=name, user=user, oauth=oauth)
        if secret is not None:
            request.secret = secret
        return (await self.call(self.turns.PutCredential, request)).credential

    async def list_credentials(self, *, user: str = "") -> list[pb.Credential]:
        """A user's credentials, or the account's, without their secrets."""
        request = pb.ListCredentialsRequest(user=user)
        return await self.list_all(self.turns.ListCredentials, request, "credentials")

    async def delete_credential(self, name: str, *, user: str = "") -> None:
        """Delete a user's credential, or the account's. The next call that needs it asks for it."""
        await self.call(
            self.turns.DeleteCredential, pb.DeleteCredentialRequest(name=name, user=user)
        )

    async def erase_user(self, user: str) -> pb.Erasure:
        """Delete a user's sessions, notes, credentials and schedules.

        If the result is not `done` yet, workers finish it, and `get_erasure` says when they have.
        """
        return (await self.call(self.turns.EraseUser, pb.EraseUserRequest(user=user))).erasure

    async def get_erasure(self, user: str) -> pb.Erasure:
        """The state of a user's latest erasure."""
        return (await self.call(self.turns.GetErasure, pb.GetErasureRequest(user=user))).erasure

    async def list_grants(self, account_id: str = "") -> list[pb.Grant]:
        """An account's grants of credit, oldest first. Only the admin key needs to name the account."""
        request = pb.ListGrantsRequest(account_id=account_id)
        return await self.list_all(self.billing.ListGrants, request, "grants")

    async def get_statement(self, month: str = "", account_id: str = "") -> pb.Statement:
        """An account's statement for a month such as `2026-12`, or by default for this one."""
        request = pb.GetStatementRequest(account_id=account_id, month=month)
        return (await self.call(self.billing.GetStatement, request)).statement

    async def void_grant(self, grant_id: str) -> pb.Grant:
        """Make a grant expire now. It needs the admin key."""
        return (await self.call(self.admin.VoidGrant, pb.VoidGrantRequest(grant_id=grant_id))).grant

    async def put_plan(self, plan: pb.Plan) -> pb.Plan:
        """Create or replace a plan. It needs the admin key."""
        return (await self.call(self.admin.PutPlan, pb.PutPlanRequest(plan=plan))).plan

    async def get_plan(self, name: str) -> pb.Plan:
        """One plan. It needs the admin key."""
        return (await self.call(self.admin.GetPlan, pb.GetPlanRequest(name=name))).plan

    async def list_plans(self) -> list[pb.Plan]:
        """All plans. It needs the admin key."""
        return await self.list_all(self.admin.ListPlans, pb.ListPlansRequest(), "plans")

    async def list_files(self, session_id: str, path: str = "") -> list[pb.SandboxFile]:
        """The files of a session's working folder, or of one folder in it."""
        request = pb.ListFilesRequest(session_id=session_id, path=path)
        return await self.list_all(self.turns.ListFiles, request, "files")

    async def get_file(self, session_id: str, path: str) -> pb.GetFileResponse:
        """One file of a session's working folder. Download it from the response's `url`."""
        return await self.call(
            self.turns.GetFile, pb.GetFileRequest(session_id=session_id, path=path)
        )

    async def create_schedule(
        self,
        cron: str,
        input: str,
        *,
        time_zone: str = "",
        session_id: str = "",
        agent_name: str = "",
        user: str = "",
        request_id: str = "",
    ) -> pb.Schedule:
        """Start a turn on a cron line, in a given session or in a new one of a stored agent."""
        request = pb.CreateScheduleRequest(
            cron=cron,
            input=[pb.Part(text=well_formed(input))],
            time_zone=time_zone,
            session_id=session_id,
            agent_name=agent_name,
            user=user,
            request_id=request_id,
        )
        return (await self.call(self.turns.CreateSchedule, request)).schedule

    async def list_schedules(self) -> list[pb.Schedule]:
        """The account's schedules."""
        return await self.list_all(self.turns.ListSchedules, pb.ListSchedulesRequest(), "schedules")

    async def get_schedule(self, schedule_id: str) -> pb.Schedule:
        """One schedule, with its next time and the outcome of its last firing."""
        request = pb.GetScheduleRequest(schedule_id=schedule_id)
        return (await self.call(self.turns.GetSchedule, request)).schedule

    async def pause_schedule(self, schedule_id: str) -> pb.Schedule:
        """Stop a schedule from firing until it is resumed."""
        request = pb.PauseScheduleRequest(schedule_id=schedule_id)
        return (await self.call(self.turns.PauseSchedule, request)).schedule

    async def resume_schedule(self, schedule_id: str) -> pb.Schedule:
        """Let a paused schedule fire again. What was due meanwhile does not run."""
        request = pb.ResumeScheduleRequest(schedule_id=schedule_id)
        return (await self.call(self.turns.ResumeSchedule, request)).schedule

    async def trigger_schedule(self, schedule_id: str, request_id: str = "") -> pb.Firing:
        """Fire a schedule once, now."""
        request = pb.TriggerScheduleRequest(schedule_id=schedule_id, request_id=request_id)
        return (await self.call(self.turns.TriggerSchedule, request)).firing

    async def delete_schedule(self, schedule_id: str) -> None:
        """Delete a schedule. A turn that it has started goes on."""
        await self.call(
            self.turns.DeleteSchedule, pb.DeleteScheduleRequest(schedule_id=schedule_id)
        )

"""The `coordinator` command group, for a fleet's operator."""

from collections.abc import Callable

import typer

from fedgame_cli.commands.coordinator import fleet, models, signals, stations, totals

app = typer.Typer(help="Create and operate a fleet.", no_args_is_help=True, rich_markup_mode=None)
_COMMANDS: dict[str, Callable[..., None]] = {
    "init": fleet.init_fleet,
    "serve": fleet.serve_fleet,
    "invite": stations.invite_stations,
    "revoke": stations.revoke_station,
    "assign": stations.assign_model,
    "group": stations.manage_groups,
    "signal": signals.manage_signals,
    "signal-token": signals.print_signal_token,
    "exchange-time": signals.configure_exchange_time,
    "total": totals.print_total,
    "risks": totals.print_risks,
    "status": fleet.print_status,
    "renew": fleet.renew_certificates,
    "retire-keys": fleet.retire_keys,
    "backup": fleet.back_up_fleet,
    "restore": fleet.restore_fleet,
    "pretrain": models.pretrain_base,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)

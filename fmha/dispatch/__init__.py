"""Which op runs a call, and the tools to see and steer that. docs/dispatch.md is the guide."""

from fmha.dispatch._decision import Candidate, Decision
from fmha.dispatch._overrides import disable, force
from fmha.dispatch._record import Record, record
from fmha.dispatch._registry import ALL_BW_OPS, ALL_FW_OPS, register, unregister
from fmha.dispatch._xformers import (
    _dispatch_bw,
    _dispatch_fw,
    _dispatch_fw_priority_list,
    _get_use_fa3,
    _set_use_fa3,
    fa3_available,
)

__all__ = [
    "ALL_BW_OPS",
    "ALL_FW_OPS",
    "Candidate",
    "Decision",
    "Record",
    "_dispatch_bw",
    "_dispatch_fw",
    "_dispatch_fw_priority_list",
    "_get_use_fa3",
    "_set_use_fa3",
    "disable",
    "fa3_available",
    "force",
    "record",
    "register",
    "unregister",
]

"""A small clean table, and its roles."""

CLEAN = """\
id,day,age,ward,dose,reward,done
a,1,30.5,east,low,0,0
a,2,31.5,,high,1.5,1
b,1,,west,none,0,0
b,2,42.5,west,low,-1,0
"""
ROLES = {
    "episode": "id",
    "time": "day",
    "observations": ["age", "ward"],
    "action": "dose",
    "reward": "reward",
    "terminal": "done",
}
ONE_STEP = {"observations": "x", "action": "a", "reward": "r"}
SEMICOLONS = CLEAN.replace(",", ";")
HEADER, *LINES = CLEAN.splitlines()

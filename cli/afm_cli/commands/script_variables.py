from afm_trainers.evaluation.script_variables import ScriptVariables

__all__ = ["ScriptVariables"]

"""Why a call runs eagerly."""


class Refusal(Exception):
    """Its text completes "The model runs without graphs: ..."."""


NO_ROOM = "too little memory is free to set some aside"

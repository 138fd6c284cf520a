from gpt2lab.measure._recording import lab_state


def hashes():  # TEMPORARY
    return {0: lab_state()}

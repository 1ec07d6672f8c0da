"""English stop words and stems, for the Bernoulli model."""

from functools import lru_cache

import Stemmer

_STOP_WORDS = """
    a about after again all also am an and any are as at be because been before being between both but by
    can could d did do does doing done down during each for from had has have having he her here hers him
    his how i if in into is it its ll m me my nor of off on once or other our ours out over re s she
    should so some such t than that the their theirs them then there these they this those through to too
    under until up us ve very was we were what when where which while who whom why will with would
    """
# Irregular forms, which Snowball's suffix stripping cannot handle. The base form comes first.
_IRREGULAR = """
    become became; begin began begun; break broke broken; bring brought; build built; buy bought;
    catch caught; child children; choose chose chosen; come came; draw drew drawn; drink drank drunk;
    drive drove driven; eat ate eaten; fall fell fallen; feel felt; fight fought; find found;
    fly flew flown; foot feet; forget forgot forgotten; get got gotten; give gave given; go went gone;
    grow grew grown; hear heard; hide hid hidden; hold held; keep kept; know knew known; lead led;
    lend lent; lose lost; make made; man men; mean meant; meet met; mouse mice; pay paid; run ran;
    say said; see saw seen; seek sought; sell sold; send sent; sing sang sung; sit sat; sleep slept;
    speak spoke spoken; spend spent; stand stood; steal stole stolen; swim swam swum; take took taken;
    teach taught; tell told; think thought; throw threw thrown; tooth teeth; understand understood;
    wear wore worn; win won; woman women; write wrote written
    """
_stop_words = frozenset(_STOP_WORDS.split())
_base_forms = {form: base for base, *forms in map(str.split, _IRREGULAR.split(";")) for form in forms}


@lru_cache(maxsize=1 << 16)
def stem_word(raw_word: bytes) -> str:
    """Return the stem of the UTF-8 `raw_word`, or "" for a stop word."""
    word = raw_word.decode(errors="replace").casefold()
    # A Stemmer is not thread-safe, and is cheap to create.
    return "" if word in _stop_words else Stemmer.Stemmer("english", 0).stemWord(_base_forms.get(word, word))

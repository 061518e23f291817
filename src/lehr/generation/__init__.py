"""Sampling from a model: one text piece by piece, or many answers at once."""

from lehr.generation.answers import Answer as Answer
from lehr.generation.batch import generate_batch as generate_batch
from lehr.generation.sampling import Sampling as Sampling
from lehr.generation.single import continuation as continuation
from lehr.generation.single import decoded_in_pieces as decoded_in_pieces
from lehr.generation.single import generate as generate
from lehr.generation.single import generate_ids as generate_ids
from lehr.generation.single import pick as pick
from lehr.generation.single import prompt_ids as prompt_ids

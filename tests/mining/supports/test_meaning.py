import pytest

from compvqa.mining.supports.meaning import means_the_same

# Each question, with its rewordings and then with texts that ask something else or are not English.
CASES = {
    "What color is the sofa?": (
        [
            "What is the couch's colour?",
            "Which color does the sofa have?",
            "The sofa is of which color?",
            "Can you tell me what color the sofa is?",
            "What color is the sofa in this photo?",
        ],
        ["What is the sofa?", "What shape is the sofa?", "What color are the sofas?", "How color is the sofa?"],
    ),
    "Is the cup left of the plate?": (
        ["Is the plate to the right of the cup?", "Tell me whether the cup is located on the left of the plate."],
        ["Is the cup right of the plate?", "Isn't the cup left of the plate?", "Is the cup on the plate?"],
    ),
    "Is there a dog?": (
        ["Do you see a dog?", "Can you see any dogs in the image?"],
        ["Is there no dog?", "Is there a hot dog?", "Is it a dog?", "Are there two dogs?", "Where is the dog?"],
    ),
    "How many dogs are there?": (["What is the number of dogs?"], ["How many black dogs are there?"]),
    "Is it 3.5 meters?": ([], ["Is it 35 meters?", "Is it -3.5 meters?"]),
    "Is the kid on the big sofa asleep?": (
        ["Is the child on the large couch sleeping?"],
        ["Is the big child on the couch sleeping?", "Is the child on the large couch awake?"],
    ),
    "Is it a sofa or a chair?": (["Is it a chair or a sofa?"], ["Is it a couch or a chair?"]),
    "Does the shirt look both red and blue?": (["Is the shirt blue and red?"], ["Is the shirt red or blue?"]),
    "Does the man look left?": ([], ["Is the man left?"]),
    "Who is holding the baby?": (["Who holds the baby?"], ["Who is the baby holding?", "What is holding the baby?"]),
    "What is the man wearing?": (["What does the guy wear?", "The man is wearing what?"], ["What is the man?"]),
    "What is in front of the car?": ([], ["What is the car in front of?", "What is in the front of the car?"]),
    "What is left of the lamp?": (["What's on the left side of the lamp?"], []),
    "What is left of the table?": ([], ["What is on the left side of the table?"]),
    "On which side of the photo is the dog?": (["Which side is the dog on?"], ["Which side is the dog?"]),
    "Is the dog that is left of the cat behind the car?": ([], ["Is the dog left of the cat that is behind the car?"]),
    "What kind of furniture is wooden?": (["Which furniture is made of wood?"], ["What furniture is not wooden?"]),
    "What kind of dog is black?": (["Which type of dog is black?"], ["Which dog is black?"]),
    "What is the vehicle called?": (["What is the vehicle?"], []),
    "What is the street called?": (["What is the name of the street?"], ["What is the street?"]),
}


@pytest.mark.parametrize("question", CASES)
def test_only_what_asks_the_same_passes(question):
    right, wrong = CASES[question]
    assert [text for text in right + wrong if means_the_same(question, text)] == right

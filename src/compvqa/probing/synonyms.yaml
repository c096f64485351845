# Everyday synonyms for the `synonym` probe, in the senses that they have in questions about photos.
# The list is model-written for this project, and comes from no thesaurus.
#
#   sofa = couch                each may replace the other
#   pic > photo = picture       a word left of ">" is replaced by those right of it, and never replaces them
#   car > automobile: [train]   the line does not apply to a question that holds one of these phrases, or its plural
#
# Words are in their base forms, and each is on one line. A heading is a part of speech, which synonym.py tells from
# the neighbouring words. A noun is swapped only if it stands alone, so compounds such as "hot dog", "tennis racket"
# and "bike lane" stay without being listed. Spellings ("donut", "doughnut") are no synonyms.

# These are in so many questions that the probe swaps them only where it can swap nothing else.
general: [person, man, woman, photo, picture, image, kind, type, look, next to, near, on top of, made of, shown]

# A checksum of its first word puts each line into a half, unless the line has one of these words. The general ones take
# turns, by how common they are in GQA. The last three follow other lines that make the same swap, as "big" does.
halves:
  taught: [kind, person, photo, woman, near, shown]
  untaught: [look, man, on top of, made of, next to, piece of clothing, biggest, lamppost]

noun:
  # People
  person > individual: [in person, per person, first person, a person, of people, do people, old people, young people]
  child = kid: [goat, sheep, lamb, animal, only child, their child, her child, his child]
  baby > infant: [a baby, animal, bear, bird, cow, elephant, giraffe, horse, sheep, zebra, mother, have, has]
  lady = woman: [first lady, ladies room, lady bug, lady liberty]
  gentleman > man: [a gentleman]
  mom > mother:
  dad > father:
  grandma > grandmother:
  grandpa > grandfather:
  teen = teenager:
  adult > grown-up: [animal, bear, bird, cat, cow, dog, elephant, giraffe, horse, sheep, zebra, an adult]
  human > human being:
  buddy > friend:
  coworker = colleague:
  pupil > student: [eye, cat, dog, dilated]
  physician > doctor:
  policeman > cop > police officer:
  fireman > firefighter:
  mailman > mail carrier:
  bicyclist = cyclist:
  motorcyclist > motorcycle rider:
  onlooker > spectator:
  vendor > seller:
  laborer > worker:
  goalie = goalkeeper:
  batter > hitter: [cake, pancake, bowl, fried, food, mix, cook, made]
  skateboarder > skater:
  ref > referee:
  # Animals
  puppy = pup: [seal, hush]
  kitty > cat: [hello, kitten, a kitty]
  doggy > dog: [doggy bag]
  bunny > rabbit: [easter, dust, slope]
  hog > pig: [bike, motorcycle]
  hippo = hippopotamus:
  rhino = rhinoceros:
  chimp = chimpanzee:
  gator > alligator:
  seagull = gull:
  bug > insect: [car, vw, volkswagen, computer]
  critter > creature > animal: [mythical, sea, stuffed, fictional]
  belly > stomach:
  # At home
  sofa = couch: [couch potato]
  refrigerator = fridge:
  television set > television = tv: [on tv, on television, of tv, of television]
  remote control = remote: [wii, area, place, location]
  telephone = phone:
  cellphone = cell phone > mobile phone:
  laptop computer > laptop:
  microwave oven > microwave:
  faucet > tap:
  bathtub = tub: [butter, cream, plastic, food, margarine, kitchen]
  restroom = washroom > bathroom:
  cupboard > cabinet:
  bookcase > bookshelf:
  countertop > counter:
  nightstand = bedside table:
  dresser > chest of drawers:
  drape > curtain:
  trashcan > trash can = garbage can:
  trash bin = garbage bin:
  trash bag = garbage bag:
  staircase = stairway:
  hallway = corridor:
  cellar > basement: [wine]
  mantel > mantelpiece:
  skillet = frying pan:
  teakettle > kettle:
  coffee maker = coffee machine:
  dish towel = tea towel:
  power outlet = electrical outlet > power socket:
  cord > cable: [bungee, blind, curtain, wood]
  stuffed animal > plush toy: [taxidermy, real]
  teddy > teddy bear:
  computer monitor = computer screen:
  stovetop = cooktop:
  piece of furniture = item of furniture:
  gift > present: [what, which, any, many, there, as a gift]
  parcel > package: [land]
  # Clothes and belongings
  necktie = tie: [game, score, railroad, track, hair, bag]
  t-shirt = tee shirt:
  baseball cap = baseball hat:
  swimsuit = bathing suit:
  piece of clothing = item of clothing = article of clothing:
  tux = tuxedo:
  tennis shoe > sneaker:
  bathrobe > robe:
  handbag = purse:
  wristwatch > watch:
  mitt > glove: [oven, kitchen]
  hoodie > hooded sweatshirt:
  life jacket = life vest:
  hairdo = hairstyle:
  billfold > wallet:
  walking stick > cane: [hike, hiking, hiker]
  # Getting about
  airplane = plane: [same plane]
  jetliner > airliner:
  chopper > helicopter: [bike, motorcycle, food, kitchen, ride, riding]
  automobile = car: [train, rail, railroad, track, engine, locomotive, subway, trolley, tram, cable, cargo, freight,
    passenger, pull, pulling, pulled, ferris, how many car]
  bicycle > bike: [motorcycle, motorbike]
  motorcycle = motorbike:
  taxicab > cab > taxi: [truck, train, semi, engine, tractor, runway, plane]
  streetcar = tram:
  pickup truck > pickup:
  fire truck = fire engine:
  limo = limousine:
  sailboat > sailing boat:
  headlamp > headlight: [head, helmet, wearing]
  train station = railway station:
  train track = railroad track = railway track:
  railroad = railway:
  gas station > filling station:
  landing strip > runway:
  parking lot > parking area:
  journey > trip:
  # In town and country
  street > road: [name, named, called, what street, which street, in the street, cross street, street smart, sesame, wall street, sign]
  freeway > highway:
  pathway = path: [flight, ball, in the path]
  alleyway = alley: [bowling]
  intersection > junction:
  crosswalk = pedestrian crossing:
  stoplight > traffic light = traffic signal:
  streetlight = street light = streetlamp = street lamp:
  lamppost = lamp post > light pole:
  hydrant = fire hydrant: [fire]
  store = shop: [in store, repair, mechanic, barber, motorcycle, work]
  bookstore = bookshop:
  drugstore > pharmacy:
  shopping mall > mall:
  eatery > restaurant:
  coffee shop > cafe:
  movie theater = cinema:
  cemetery = graveyard:
  tombstone = gravestone = headstone:
  steeple = spire:
  pillar > column:
  rooftop > roof:
  entryway > entrance:
  handrail > railing:
  ballpark > baseball stadium:
  ocean > sea: [a, an, which ocean, what ocean, name]
  harbor > port:
  region > area:
  location > place: [location of, at this location, this location]
  seashore > shore:
  creek > stream:
  shrub = bush: [in the bush, president, african]
  rock > stone: [made, material, music, band, concert, climb, climbing, formation, on the rock, of rock]
  country > nation: [in the country, a country, city, side, rural, town, cross, music]
  # Food
  beverage = drink: [a drink, can, could, do, does, did, will, would]
  veggie > vegetable: [pizza, burger]
  hamburger = burger: [meat, veggie]
  frankfurter > hot dog:
  soft drink > soda:
  scallion = green onion:
  garbanzo bean > chickpea:
  supper > dinner:
  # Other things
  ad = advertisement: [an ad for]
  movie > film:
  tune > song: [in tune, of tune]
  emblem > symbol:
  mic > microphone:
  loudspeaker > speaker:
  center = middle: [on the center, shopping, city, town, in center, of center, field, line, day, night, winter, summer, middle of a,
    middle east, middle age, middle aged, a center, kind, type, what center]
  occupation = profession > job:
  purpose > function: [on purpose, trip, visit, gathering, meeting, event, photo, picture, image]
  error = mistake:
  contest = competition:
  prize > award:
  wound > injury:
  odor > smell:
  quantity > amount:
  object = item: [menu, food, item of, items of, eat, wear, wearing]
  grin > smile:

# These have one number only: mass nouns, plurals, and those whose plurals differ in sense.
fixed noun:
  man = guy: [a man, man made, pac, spider, iron, gender, male, female, animal]
  pants = trousers:
  spectacles > eyeglasses > glasses:
  blue jeans > jeans:
  attire > apparel > clothing: [a, formal, casual]
  luggage = baggage: [many luggage, many baggage]
  rubbish > trash = garbage: [take out, emptied, empty, full]
  silverware = flatware > cutlery:
  headwear = headgear:
  frosting = icing: [plane, wing, road]
  mayo = mayonnaise:
  toilet tissue > bathroom tissue > toilet paper:
  sunshine > sunlight:
  rainfall > rain:
  autumn > fall:
  midday = noon: [high]
  daybreak > dawn:
  twilight > dusk:
  cash > money:
  freight = cargo:
  ping pong = table tennis:

adjective:
  big = large: [big ben, large screen, big brother, big sister, big toe, big game, big day, big deal, big fan, big bird, big mac,
    big cat, big air, big rig, big band, big league, big top, big apple, big screen, big boy, big girl, big kid,
    at large, extra large, large amount, large number, large quantity, large print]
  bigger = larger:
  biggest = largest:
  gigantic > huge = enormous:
  miniature > tiny: [golf, horse, pony, breed, dog, train, model]
  skinny > thin: [jeans, tie, pants]
  slender = slim: [chance]
  chubby = plump:
  unclean > dirty:
  messy = untidy: [eat, eater, eating, food, sandwich, meal, pizza, dog, job, burger, cake]
  tidy > neat: [tidy up, should, will, would]
  damp = moist: [cake, weather, day, outside]
  chilly > cold: [dog, pepper, food, bowl, hot]
  happy > cheerful: [happy birthday, happy meal, happy hour, happy with, happy about, happy to, happy that, happy face,
    happy for, happy being, couple, ending, marriage]
  glad > pleased:
  sad = unhappy: [story, event, occasion, scene, day, movie, picture, photo, image, is it, is this]
  mad > angry: [cow, hatter, scientist, skills]
  sleepy = drowsy:
  weary > tired:
  exhausted > worn out:
  sick > ill: [sick of, trick, a sick, the sick]
  injured > hurt: [an injured, the injured]
  wealthy > rich:
  intelligent > smart:
  courageous = brave:
  timid > shy:
  impolite = rude:
  amusing > funny:
  weird = strange > odd:
  uncommon > unusual:
  famous = well-known:
  dangerous > unsafe: [animal, bear, dog, creature, elephant, cat, bird, cow, bull, giraffe, zebra, horse, man, person]
  hazardous > risky: [material, waste, cargo, chemical]
  expensive = pricey > costly:
  inexpensive > cheap:
  tasty = delicious:
  nutritious > nourishing:
  uncooked > raw:
  beautiful > lovely:
  ugly > unattractive:
  comfy > comfortable:
  cloudy = overcast: [water, glass, liquid, drink, mirror, window, eye]
  foggy > misty: [mirror, window, glass]
  blurry = blurred:
  rapid > swift:
  circular > round: [saw, motion, pattern]
  ripped > torn: [muscle, man, he, ripped off, ripped up]
  additional > extra:
  easy > simple: [over easy, easy chair, it easy]
  difficult > hard:
  entire > whole:
  incorrect > wrong:
  appropriate = suitable:
  main = primary: [main street, main road, main course, main dish, primary color, primary school, main color, water,
    main character]
  predominant = dominant: [hand, arm, foot, male, animal, eye, leg]
  closest = nearest: [friend, time, holiday, resemble]
  farthest = furthest:
  distant > faraway:
  vacant > unoccupied: [look, stare, expression]
  transparent = see-through:
  authentic = genuine:
  contemporary > modern:
  wireless > cordless: [network, internet, router, signal, connection, computer, laptop, phone, technology, device]
  noisy > loud:
  shirtless > bare-chested:
  unmarried > single:

# These stand before their noun only: "the little dog".
attributive adjective:
  little = small: [a little, little league, little leaguer, little brother, little sister, little bit, little finger,
    small amount, small number, small business, small town, small talk, small size]

# These stand after their noun only: "the dog is asleep", but not "the asleep dog".
predicate adjective:
  asleep = sleeping: [fall, fallen, falling, fell, fast, sound, for, of, while, like, enjoy, half, when, after, before,
    where, why]
  afraid = scared = frightened:
  closed = shut: [store, shop, road, street, restaurant, business, park, lane, bridge, beach, building, market, place,
    closed off, closed in, umbrella, who, has, have, did, to shut, shut down, shut off, shut up, toe, sign, airport]
  seated > sitting: [be seated, being, can, could, get]
  located = situated:
  pictured > shown = depicted: [shown on, pictured on, depicted on, being, shown to, clock, time, screen, tv, as, by,
    has, have]
  illuminated > lit:
  stationary > motionless:
  alike > similar: [exactly, dressed, look]

verb:
  talk = speak: [talk about, talking about, language, english, spoken, speak to the, talk show]
  yell = shout:
  weep > cry:
  purchase = buy:
  begin > start:
  repair > fix:
  assist > help:
  attempt > try:
  select > choose:
  construct > build:
  manufacture > make:
  toss > throw: [salad, coin, dough, pizza, serve]
  leap > jump:
  hug = embrace:
  gaze > stare:
  sniff > smell:
  stroll > walk:
  depart > leave: [depart from, departing from, departed from]
  occur = happen: [happen to, happened to, happening to, happens to, occur to, occurred to, happening with]
  require > need: [required to, required by, law, is required, are required]
  permit = allow: [allow for, allows for]
  prohibit = forbid:
  conceal > hide:
  resemble > look like: [resembled, resembling, most, closely]
  participate > take part:
  remain > stay: [many, much, remaining, remains]
  reside > live:
  consume > eat: [drink, beverage, liquid, alcohol, wine, beer, coffee, fuel, gas, energy, power, water, glass, cup,
    bottle, milk, tea, juice, soda]
  utilize > use:
  collide > crash:
  indicate > show: [indicated]

place adverb:
  outdoors = outside: [the outside, the outdoors, from outside, outside of, look, looking, see, seen]
  indoors > inside:

adverb:
  probably > likely: [probably not]
  maybe = perhaps:
  usually = normally = typically: ["normally ?", walk, working, behave, behaving, acting, dressed, functioning]
  mostly = mainly > primarily:
  almost = nearly:
  totally > completely = entirely:
  partially = partly:
  approximately > roughly:
  currently = presently:
  frequently > often:
  quickly = rapidly:
  properly = correctly: [dressed]

pronoun:
  someone = somebody:
  anyone = anybody:
  everyone = everybody:
  no one = nobody:

# Only where it is the photo that the question is about, and not one that hangs in it.
the photo:
  pic > photograph = photo = picture = image: [wall, frame, framed, screen, mirror, poster, hanging, painting, drawing,
    pictured, photo of, picture of, image of, tv, monitor, shirt]

# As in "what kind of".
classifier:
  sort = kind = type:

# Only before an adjective or "to be", so that "look like" and "look at" stay.
linking verb:
  look > appear = seem: [look good, looks good, look alike]

preposition:
  next to = beside: [next to last, next to the last, right next to, beside the point]
  under = underneath = beneath: [under the weather, under the age, under the influence, under the limit, under the speed,
    under a year, under the water, under a, down under]
  near = close to: [how, too, very, so, as, is it, is this]
  on top of = atop: [on top of the world]
  made out of > made of = made from: [made from scratch, made from a, made from the, made from this, made from these]

"""Parses a column header into a unit and keyword tags, in the languages that meter exports commonly use.

Keywords only rank columns whose values already make them candidates, and a unit outranks any keyword. A missing keyword
causes a rejection or a less specific station name. Keywords are in lower case without accents, and `*` matches any
letters, for compound words.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import lru_cache, reduce
from operator import or_

# Phrases that map to one keyword.
_PHRASE_REPLACEMENTS = {
    r"plug(ged)? in": "plugin",
    r"plug(ged)? out": "plugout",
    r"charg(e|ing) (point|box)": "chargepoint",
    r"feed in|fed in|(to|into) (the )?grid|\b(1 0 )?2 (8|29) \d\b": " export ",
    r"from (the )?grid|grid (consumption|usage)|netzverbrauch|\b(1 0 )?1 (8|29) \d\b": " import ",
    r"\bhet net\b": "grid",
    r"(off|mid) peak": "offpeak",
    r"on peak": "peak",
    r"peak (power|demand|load)": "max power",
    r"(phase|fase|mains|leg) ?[abc123]\b|\b(tariff?|tarief|rate) ?\d\b": "phase",
    r"current (?=power|session|energy|consumption|usage|load|demand|meter|value)": "",
    r"\bcurrent\b": "amps",
    r"state of charge": "soc",
    r"per (interval|period|hour|day|session)": "interval",
    r"meter (reading|value)s?": "meter reading",
}
_LETTER_REPLACEMENTS = str.maketrans({"ø": "o", "æ": "ae", "ł": "l", "\u0131": "i"})
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[\W_]+")
POWER_UNITS = {"kw": 1.0, "w": 1e-3, "mw": 1e3}
ENERGY_UNITS = {"kwh": 1.0, "wh": 1e-3, "mwh": 1e3}
UNITS = POWER_UNITS | ENERGY_UNITS
UNIT_NAMES = {"kw": "kW", "w": "W", "mw": "MW", "kwh": "kWh", "wh": "Wh", "mwh": "MWh"}
MAX_HEADER_CHARACTERS = 300
_UNIT_SPELLINGS = {
    r"(kilo[ _-]?|(?<![a-z])k)watts?|(?<![a-z])k[ _]w(?=h?(?![a-z]))|квт|千瓦": "kW",
    r"mega[ _-]?watts?": "MW",
    r"(?<![a-z])(watts?|вт)(?![a-z])": "(W)",
    r"(?<![a-z])watt(stunden?|hours?)": "Wh",
    r"\(W\)[ _·.*-]?(hours?|heures?|h|ч)(?![a-z])": "Wh",
    r"(?<=[km]W)[ _·.*-]?(hours?|stunden?|heures?|uur|hrs?|h|ч|时)(?![a-z])": "h",
    r"(?<=[km]Wh)s(?![a-z])": "",
    r"kwh ?/ ?h(?![a-z])": "kW",
}
_UNIT = re.compile(
    r"(?<![A-Za-z])(?:in )?((?i:[km]?wh?))(?=$|[^A-Za-z]|[A-Z][a-z])"  # "Energy (kWh)", "kWhDelivered"
    r"|(?<=[a-z])([Kk][Ww][Hh]?|Wh|W)(?![a-z])"  # "energyKwh"
    r"|(?<=[a-z]{4})(kwh?)$"  # "energykwh"
)
_RATING = re.compile(r"(?<![\w.])\d+([.,]\d+)? ?kW(?!h)", re.IGNORECASE)  # "Rapid 50 kW" is a name
_OTHER_UNIT = re.compile(
    r"[%€$£¥°℃]|(/|per ?|pro )[km]wh|(?<![a-z])([km]va(rh?|h)?|va(rh?|h)?(?![ _][a-z]{3})|hz|eur|usd|gbp|nok|sek"
    r"|dkk|chf|pln|kg|m3|dbm)(?![a-z])|(?-i:(?<![a-z])mWh?(?![a-z]))|[(\[] ?(v|a|ma|ah|km|mi|ct|p|c) ?[)\]]",
    re.IGNORECASE,
)
_PHASE_LETTER = re.compile(r"[(\[] ?[AC] ?[)\]]")


class Tag(Flag):
    NONE = 0
    STOPWORD = auto()
    TIME = auto()
    START = auto()
    END = auto()
    RECORDED = auto()  # the time of storage or billing, and not of consumption
    DURATION = auto()
    CHARGING = auto()
    IDLE = auto()
    SESSION = auto()
    POWER = auto()
    ENERGY = auto()
    VALUE = auto()
    REGISTER = auto()
    TOTAL = auto()
    NET = auto()
    IMPORT = auto()
    EXPORT = auto()
    OUTPUT = auto()  # export if there is also an import; otherwise a charger's output
    CONSUMPTION = auto()
    PRODUCTION = auto()
    PART = auto()  # a phase or a tariff
    EXTREME = auto()
    OTHER = auto()  # a quantity other than load
    IDENTIFIER = auto()
    NAME = auto()
    SITE = auto()
    STATION = auto()
    METER = auto()
    CONNECTOR = auto()
    UNIT = auto()


_KEYWORDS = {
    Tag.STOPWORD: """
        of the and in at on for by de du des la le les del di da van der und en et och og i el active activa
        attiva act actief actieve aktiv* wirk electric* elec strom stroom mean avg average averaged mittel* moyen*
        gemiddeld* sum first last instant* actual aktuell* now measured read recorded interval* period* ac sensor
        grid netz rete red reseau utc gmt local lokal* iso z hh mm ss yyyy dd data""",
    Tag.TIME: """
        time* *time date* *date dt ts ds epoch unix when changed *zeit zeit* *datum datum* fecha hora heure horodat*
        tijd* *tijd tid tids* *tid *tidspunkt *tidpunkt dato klokke* *aika aika* pvm paiva* ora orario data czas*
        godzina cas ido* tarih* saat дата время *时间* *時間* *日時* *日期* *時刻* *시간* *일시*""",
    Tag.START: """
        start* *start begin* *beginn from plugin connect connected connection arriv* *anfang* von ab debut* desde
        inici* iniz* dal van vanaf fra fran alku* alk* aloitus* od pocz* rozpocz* zacat* kezd* baslang* initial
        ankunft* начал* *开始* *開始* *시작*""",
    Tag.END: """
        end ended ending endtime enddate ende endzeit* enddatum endstand *ladeende stop* *stop to until till
        finish* plugout unplug* disconnect* depart* done complete* final bis beendet abfahrt* fin fine fim hasta
        al tot eind* til slut* loppu* lopetus* paatty* do koniec konec zakoncz* vege bitis* конец оконч* *结束* *終了*
        *종료*""",
    Tag.RECORDED: """
        created updated modified inserted received reported invoic* bill* paid payment booked booking reserv*
        exported erstellt* rechnung* abrechnung* factur* faktur* authori* expir* due""",
    Tag.DURATION: """
        duration* *dauer* duree duracion durata duracao *duur varighe* *kesto* trwania trvani stay elapsed length
        ladezeit laadtijd ladetid laddtid длительн* *时长*""",
    Tag.CHARGING: """
        charge charging charged chargetime lade laden ladung ladedauer ladezeit ladeende ladestart ladebeginn
        geladen* laadtijd laadduur ladetid laddtid latausaika carga recarga ricarica recharge stromfluss delivered
        added done""",
    Tag.IDLE: "idle parking parked overstay blocking wait* pause* standzeit park*zeit park*dauer blockier* inactive",
    Tag.SESSION: "session* transaction* cdr ladevorgang* sessie* sesion* transactie* transaktion* rfid",
    Tag.POWER: """
        power load demand *leistung* puissance potenc* potenza *vermogen *effekt *teho moc vykon teljesitmeny guc
        lastgang мощность *功率*""",
    Tag.ENERGY: """
        energ* *energy *energie *energi *energia enerji *arbeit energiemenge lademenge strommenge *энерги* *电量*
        *電力量* *충전량*""",
    Tag.VALUE: "value* state y val *wert werte valeur valor* waarde verdi varde vaerdi arvo wartosc hodnota reading*",
    Tag.REGISTER: """
        cumul* accumul* kumul* acumul* register* counter lifetime index *zahlerstand* *zaehlerstand* *meterstand*
        *tellerstand* *malerstand* matarstallning *lukema""",
    Tag.TOTAL: "total* overall all gesamt* summe totaal yhteensa razem suma celkem",
    Tag.NET: "net netto saldo balance",
    Tag.IMPORT: """
        import imported importa* importe importee offtake forward purchased bought *bezug* bezogen* afname*
        levering soutir* prelev* prelievo pobor pobran* uttag uttak kjop* osto odber""",
    Tag.EXPORT: """
        export exported exporta* exporte exportee inject* inyec* injec* feedin returned return ret reverse sold
        discharg* *einspeis* eingespeist* entlade* terug* immess* immission* vertid* excedent* oddan* inmat*
        innmat* myynti v2g surplus""",
    Tag.OUTPUT: "out received abgabe* lieferung",
    Tag.CONSUMPTION: """
        consum* consomm* conso usage used use *verbrauch* *verbruik* *forbruk* *forbrug* *forbrukning* *kulutus*
        zuzycie spotreba fogyasztas tuketim потреблен*""",
    Tag.PRODUCTION: "produc* produk* produz* generat* *erzeug* opwek* *tuotanto* yield ertrag",
    Tag.PART: """
        l1 l2 l3 t1 t2 t3 t4 f1 f2 f3 phase* fase* tariff tarif tarief rate day night peak offpeak shoulder ht nt
        hp hc dag nacht tag jour nuit dal normaal laag hoog piek high low""",
    Tag.EXTREME: "max* min minim* pmax pmin highest lowest spitze*",
    Tag.OTHER: """
        price* cost* fee* tax vat revenue *preis* *kosten* betrag prix cout* montant tarifa precio importo prezzo
        preco custo *prijs bedrag *pris kostnad* belop* hinta cena koszt* volt* *spannung* tension* spanning amp
        amps ampere* amperage i1 i2 i3 u1 u2 u3 stromstarke intensite corriente corrente freq* temp temperat*
        humidity soc percent* prozent* mileage odometer kilometer* distance range co2* ghg carbon emission*
        gasoline savings gas water reactiv* reattiv* blind* apparent* schein* factor pf cos* rssi uptime latitude
        longitude lat lon lng postal zip count capacity kapazitat limit* setpoint offered requested rated nominal
        contracted forecast* quality status flag occupancy year month week weekday hour minute per""",
    Tag.IDENTIFIER: """
        id ids pk no nr num number *nummer* numero uuid uid identif* serial code key row unnamed table ean mpan
        mprn cups pod prm nmi""",
    Tag.NAME: "name naam nom nombre nome navn namn nimi nazwa bezeichnung label",
    Tag.SITE: "site location garage standort locatie emplacement ubicacion sted plats sijainti lokalizacja",
    Tag.STATION: """
        station* *station charger chargepoint chargebox loadpoint cp evse wallbox ladepunkt* ladesaule* laadpaal
        laadpunt borne estacion cargador stazione colonnina lader ladestasjon laddare *asema stacja""",
    Tag.METER: "meter entity unique device zahler zaehler zahlpunkt compteur contador maler ean mpan mprn cups nmi",
    Tag.CONNECTOR: "connector* port socket outlet plug anschluss",
    Tag.UNIT: "unit* uom *einheit unite unidad* eenheid enhet enhed yksikko jednostka",
}
_KEYWORD_PATTERNS = {tag: re.compile("|".join(words.replace("*", ".*").split())) for tag, words in _KEYWORDS.items()}
DIRECTIONS = Tag.IMPORT | Tag.EXPORT | Tag.CONSUMPTION | Tag.PRODUCTION
STATION_TAGS = Tag.SITE | Tag.STATION | Tag.METER
QUANTITIES = Tag.POWER | Tag.ENERGY | Tag.REGISTER | DIRECTIONS
_NON_SUBJECT_TAGS = ~(Tag.SITE | Tag.STATION | Tag.CONNECTOR | Tag.IDLE | Tag.NAME)
_WATT_CONTEXT_TAGS = QUANTITIES | Tag.VALUE | Tag.EXTREME | Tag.TOTAL | Tag.NET


def strip_accents(text: str) -> str:
    stripped = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return unicodedata.normalize("NFC", stripped)


def tokenize_header(text: str) -> tuple[str, ...]:
    text = re.sub(r"(?<!\w)([AP]\+|\+[AP])(?!\w)", " import ", strip_accents(text))
    text = re.sub(r"(?<!\w)([AP]-|-[AP])(?![\w-])", " export ", text)
    text = _WORD_BOUNDARY.sub(" ", text).casefold().translate(_LETTER_REPLACEMENTS)
    for phrase, word in _PHRASE_REPLACEMENTS.items():
        text = re.sub(phrase, word, text)
    return tuple(text.split())


@lru_cache(4096)
def get_word_tags(word: str) -> Tag:
    tags = reduce(or_, (tag for tag, pattern in _KEYWORD_PATTERNS.items() if pattern.fullmatch(word[:60])), Tag.NONE)
    return tags & ~Tag.START if tags & Tag.END else tags  # a compound word such as "ladeende" can match both


@dataclass(frozen=True)
class Header:
    text: str
    name: str  # the text without its unit
    unit: str | None
    words: tuple[str, ...]
    tags: Tag  # the union over `words`
    subject: str  # the words that identify the measured object, as "garage 2" in "Garage 2 power"
    has_other_unit: bool

    def has_tag(self, tags: Tag) -> bool:
        return bool(self.tags & tags)

    def has_only_tags(self, tags: Tag) -> bool:
        """Return whether every word has one of `tags` or is a stopword."""
        return all(get_word_tags(word) & (tags | Tag.STOPWORD) for word in self.words)

    @property
    def last_word_tags(self) -> Tag:
        return get_word_tags(self.words[-1]) if self.words else Tag.NONE

    @property
    def has_quantity(self) -> bool:
        return bool(self.unit) or self.has_tag(QUANTITIES)

    @property
    def is_energy(self) -> bool:
        if self.unit:
            return self.unit in ENERGY_UNITS
        return self.has_tag(Tag.ENERGY | Tag.REGISTER | DIRECTIONS) and not self.has_tag(Tag.POWER)

    @property
    def is_outflow(self) -> bool:
        return self.has_tag(Tag.EXPORT | Tag.OUTPUT | Tag.PRODUCTION) and not self.has_tag(Tag.IMPORT | Tag.NET)

    @property
    def is_other_quantity(self) -> bool:
        return self.has_other_unit or self.has_tag(Tag.OTHER)


def normalize_text(text: str) -> str:
    """Normalize Unicode and whitespace, and remove invisible characters."""
    text = re.sub(r'^="(.*)"$', r"\1", text)  # ="..." forces a spreadsheet cell to be text
    text = re.sub(r"\x1b\[[\d;]*m|[\x00\ufeff\u200b]", "", unicodedata.normalize("NFC", text))
    return " ".join(text.split())


def format_names(names: Sequence[str], count: int = 6) -> str:
    more = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(f"{name[:60]!r}" for name in names[:count]) + more


def format_reasons(skipped: Counter[str]) -> str:
    return "".join(f"; {count} rows: {reason}" for reason, count in (+skipped).items())


@lru_cache(4096)
def parse_header(text: str) -> Header:
    text = re.sub(r'^"(.*)"$', r"\1", normalize_text(unicodedata.normalize("NFKC", text[:MAX_HEADER_CHARACTERS])))
    normalized = text
    for spelling, unit_name in _UNIT_SPELLINGS.items():
        normalized = re.sub(spelling, unit_name, normalized, flags=re.IGNORECASE)
    match = _find_unit(normalized)
    # A header has one unit. So in "Energy Wh (A)" the letter names a phase or a socket, and is not amperes.
    has_other_unit = bool(_OTHER_UNIT.search(_PHASE_LETTER.sub("", normalized) if match else normalized))
    unit, name = None, text
    if match and not has_other_unit:
        unit = next(group for group in match.groups() if group).lower()
        name = f"{normalized[: match.start()]} {normalized[match.end() :]}"
        name = " ".join(re.sub(r"[(\[]+\s*[)\]]+", "", name).split()).strip(" _/,.").removesuffix(" -")
    words = tokenize_header(name)
    tags = reduce(or_, map(get_word_tags, words), Tag.NONE)
    subject = " ".join(word for word in words if not get_word_tags(word) & _NON_SUBJECT_TAGS)
    return Header(text, name, unit, words, tags, subject, has_other_unit)


def _find_unit(text: str) -> re.Match[str] | None:
    """Return the last unit in `text`. A lone W or MW may be part of a name, as in "Car park W"."""
    ratings = [match.end() for match in _RATING.finditer(text)]
    for match in reversed([match for match in _UNIT.finditer(text) if match.end() not in ratings]):
        is_delimited = match.start() == 0 and match.end() == len(text)
        is_delimited |= text[: match.start()].rstrip().endswith(("(", "[", "_", "/", ","))
        is_unit = match[0].lower() not in ("w", "mw") or is_delimited
        if is_unit or any(get_word_tags(word) & _WATT_CONTEXT_TAGS for word in tokenize_header(text)):
            return match
    return None
